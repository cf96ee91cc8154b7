"""Makes a group's imports once, then forks a job for each line on stdin. It never calls a model itself."""

import atexit
import gc
import importlib
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

from harness.job import Job, start_autograd
from harness.scenario import scenarios_of

# Any optimizer imports the compiler.
_ALWAYS = ("torch._dynamo",)


def import_ahead(scenarios):
    for need in (*_ALWAYS, *(need for each in scenarios for need in each.needs)):
        module, _, attribute = need.partition(":")
        with suppress(ImportError, AttributeError):
            getattr(importlib.import_module(module), attribute)


def warm_up_the_compiler():
    """Its first use takes a second of imports. It would also start CUDA, so this is for the CPU only."""
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))  # no gradient: autograd must not start here
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def serve():
    """Returns a request in each child, so that the child can end as any Python does."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def move_in(folder):
    os.setsid()
    os.chdir(folder)
    for number, path in enumerate((os.devnull, "../stdout", "../stderr")):
        opened = os.open(path, os.O_WRONLY | os.O_CREAT if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)


def leave_quickly():
    """Tearing down torch's modules takes longer than a job. Scenarios that end the job themselves do go through it."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def main(group):
    scenarios = scenarios_of(group)
    import_ahead(scenarios.values())
    if group == "cpu":
        warm_up_the_compiler()
    gc.freeze()  # or each fork would copy every page that its collector visits
    request = serve()
    move_in(request["folder"])
    scenario = scenarios[request["scenario"]]
    if group == "cpu":
        start_autograd()
    job = Job(request["situation"], scenario.device or ("cuda" if group == "cuda" else "cpu"))
    if request["start"]:
        with mock.patch.dict(os.environ, request["variables"]):
            importlib.import_module("memwatch").start()
    Path("../evidence.json").write_text(json.dumps(job.enter_situation(request["leaking_steps"])))
    scenario.play(job)
    job.finish()
    leave_quickly()


if __name__ == "__main__":
    main(sys.argv[1])
