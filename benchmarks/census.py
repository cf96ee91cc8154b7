"""What a leak's diagnosis costs, in heaps of several shapes. Run: python benchmarks/census.py [MILLIONS_OF_OBJECTS]

Each heap is built in a process of its own. `gc walk` is the plain way, side by side: list the collector's objects and
pick the tensors. `longest stall` is the slowest single call of a diagnosis that finds no holder, and so searches
everywhere. All times are CPU time.
"""

import gc
import subprocess
import sys
from time import thread_time

import torch

from memwatch.diagnosis.holders import Inventory
from memwatch.diagnosis.leak import diagnose_leak
from memwatch.memory import HOST
from memwatch.schedule import Budget


class Sample:
    def __init__(self, number):
        self.tokens = [number]


def tree(depth):
    return {f"branch{index}": tree(depth - 1) for index in range(10)} if depth else [0.5]


def chain(nodes):
    total = torch.zeros((), requires_grad=True)
    for _ in range(nodes):
        total = total + 1
    return total


HEAPS = {
    "nothing": lambda count: None,
    "list of instances": lambda count: [Sample(number) for number in range(count // 3)],
    "dict of lists": lambda count: {str(number): [number] for number in range(count // 3)},
    "tree of small dicts": lambda count: [tree(5) for _ in range(count // 330_000)],
    "tensors (a tenth)": lambda count: [torch.empty(1) for _ in range(count // 10)],
    "graph nodes (a tenth)": lambda count: chain(count // 10),
    "5,000 modules": lambda count: torch.nn.ModuleDict({f"layer{n}": torch.nn.Linear(2, 2) for n in range(5000)}),
}


def timed(work):
    began = thread_time()
    work()
    return thread_time() - began


def measure(name, count):
    torch.optim.SGD([torch.zeros(1)])  # imports what a training job has
    gc.disable()
    heap = HEAPS[name](count)
    gc.collect()
    gc.enable()
    plain = timed(lambda: [value for value in gc.get_objects() if isinstance(value, torch.Tensor)])
    holders = timed(lambda: Inventory(HOST).largest())
    diagnosis, unseen, calls = diagnose_leak(HOST, 100_000, Budget(1, 1000)), [], []
    for step in range(1, 200):
        unseen.append(torch.UntypedStorage(100_000))  # which the census does not weigh
        calls.append(timed(lambda step=step: diagnosis.advance(step)))
    print(
        f"{name:22} gc walk {plain:5.2f} s | largest holders {holders:5.2f} s ({holders / plain:4.2f} of it) | "
        f"longest stall {max(calls):5.2f} s | 200 steps {sum(calls):5.2f} s | idle step {min(calls) * 1e6:3.1f} us"
    )
    return heap


if __name__ == "__main__":
    millions = sys.argv[1] if sys.argv[1:] else "10"
    if sys.argv[2:]:
        measure(sys.argv[2], int(float(millions) * 1e6))
    else:
        for name in HEAPS:
            subprocess.run([sys.executable, "-W", "ignore", __file__, millions, name], check=True)
