"""What observing convolutions costs ResNet-50. Exits 1 if a target is missed.

    tests/cudasim/run -- python benchmarks/convolutions.py [STEPS]

On cudasim a step is torch's host-side code alone, so a real GPU's step is at least as long.
"""

import sys
import tracemalloc
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import torch
from torchvision.models import resnet50

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from studied import Studied

SHARE = 0.01


def timed_step(job, shape):
    batch = torch.empty(shape, device="cuda")
    began = process_time()
    job.step(batch)
    return process_time() - began


def settled(model):
    """Steps alternate between a job that was never studied and one whose shape has been."""
    shape = (32, 3, 224, 224)
    alone, watched = Studied(model, SHARE), Studied(model, SHARE)
    alone.seen.add((shape,))
    timed_step(alone, shape)
    before = median(timed_step(alone, shape) for _ in range(100))
    timed_step(watched, shape)
    pairs = [(timed_step(alone, shape), timed_step(watched, shape)) for _ in range(300)]
    ratio = median(second / first for first, second in pairs)
    after = median(second for _, second in pairs)
    installed = torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")
    print(f"settled: step {1000 * before:.1f} ms before the study and {1000 * after:.1f} after, paired {ratio:.3f}x;")
    print(f"  {watched.begun} of {watched.steps} steps studied, kernels {'still' if installed else 'not'} intercepted")
    return watched.begun == 1 and not installed


def always_new(model, steps):
    """A studied step is compared with the declined steps around it, which have new shapes as well."""
    job = Studied(model, SHARE)
    shapes = ((batch, 3, 224 + 16 * h, 224 + 16 * w) for h, w, batch in product(range(16), range(16), range(32, 2, -1)))
    begin, asking = job.study.begin, []

    def timed_begin(*arguments):
        began = process_time()
        begin(*arguments)
        asking.append(process_time() - began)

    def step():
        segments = job.study._probe.segments
        return timed_step(job, next(shapes)), job.study._probe.segments > segments

    job.study.begin = timed_begin
    while step()[1]:  # spends the initial savings
        pass
    saved_for, began = job.steps - 1, perf_counter()
    log = [step() for _ in range(steps)]
    elapsed = perf_counter() - began
    extras = [
        seconds - median(near for near, studied in log[max(0, index - 20) : index + 20] if not studied)
        for index, (seconds, studied) in enumerate(log)
        if studied
    ]
    declining = median(asking)
    share = (sum(extras) + steps * declining) / elapsed
    print(f"new shape every step: step {1000 * median(seconds for seconds, _ in log):.1f} ms, overhead {share:.2%};")
    print(
        f"  the first {saved_for} shapes studied, then {len(extras)} of {steps} at {1000 * median(extras):.1f} ms each;"
    )
    print(f"  {1e6 * declining:.0f} us to decline one")
    return share <= SHARE


def held_memory(shapes=100_000):
    job = Studied(torch.nn.Conv1d(1, 1, 1).cuda(), 10 * SHARE)
    job.step(torch.empty(1, 1, 1, device="cuda"))
    tracemalloc.start()
    for length in range(2, shapes):
        job.step(torch.empty(1, 1, length, device="cuda"), backward=length % 100 == 0)
        job.seen.clear()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(f"after {shapes:,} shapes, {job.study._probe.segments:,} of them studied: {held / 2**20:.2f} MiB held")
    return held < 2 * 2**20


if __name__ == "__main__":
    resnet = resnet50().cuda()
    results = [settled(resnet), always_new(resnet, int(sys.argv[1]) if sys.argv[1:] else 3000), held_memory()]
    sys.exit(not all(results))
