"""Runs each of some jobs in a fork, diagnoses a leak from its tenth step on, and prints its last finding."""

import json
import os
import runpy
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from memwatch.diagnosis import workers
from memwatch.diagnosis.leak import diagnose_leak
from memwatch.memory import HOST, WORKERS, device_memory
from memwatch.schedule import Budget

MEMORIES = {memory.name: memory for memory in (HOST, WORKERS, device_memory("cuda", 0))}


def diagnose(script, memory, bytes_per_step):
    workers.install()
    diagnosis = diagnose_leak(MEMORIES[memory], bytes_per_step, Budget(1, savings=1000))
    steps = iter(range(1, 10**6))

    def tick(*_):
        if (step := next(steps)) >= 10 and not diagnosis.done:
            diagnosis.advance(step)

    register_optimizer_step_post_hook(tick)
    runpy.run_path(script, {"tick": tick}, "__main__")
    print(json.dumps(diagnosis.conclude(next(steps))), flush=True)


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # its slow imports, once for all
    for job in json.loads(sys.argv[1]):
        if os.fork() == 0:
            diagnose(*job)
            os._exit(0)
        os.wait()
