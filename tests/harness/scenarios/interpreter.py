"""Python's own tools, and the state of the interpreter and the process."""

import cProfile
import gc
import inspect
import io
import logging
import logging.config
import os
import pdb
import pstats
import resource
import signal
import sys
import tempfile
import threading
import traceback
import tracemalloc
import warnings
import weakref
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import harness.job
from harness.scenario import scenario

JOB_FILE = harness.job.__file__


@scenario
def trace_function(job):
    """As a coverage tool does."""

    def trace(frame, event, argument):
        if frame.f_code.co_filename != JOB_FILE:
            return None
        print(event, frame.f_lineno)
        return trace

    sys.settrace(trace)
    job.train()
    print(sys.gettrace() is trace)
    sys.settrace(None)


@scenario
def debugger(job):
    commands = io.StringIO("next\nnext\n!rate = 0.5\nnext\nnext\np rate\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=sys.stdout, nosigint=True, readrc=False)
    debugger.use_rawinput = False
    rate = 0.1
    debugger.set_trace()
    job.train()
    job.step()
    job.learn(rate)
    job.train()
    job.step()
    print(rate)


@scenario
def python_profiler(job):
    with cProfile.Profile() as profile:
        job.train()
    calls = pstats.Stats(profile).stats
    print(sorted((name, count) for (file, _, name), (count, *_) in calls.items() if file == JOB_FILE))


@scenario
def allocation_tracer(job):
    tracemalloc.start(2)
    job.step()
    high = bytearray(32 << 20)
    del high
    job.train()
    print(tracemalloc.is_tracing(), tracemalloc.get_traceback_limit(), tracemalloc.get_traced_memory()[1] >= 32 << 20)
    tracemalloc.stop()


@scenario
def warnings_and_their_places(job):
    class Warns(nn.Linear):
        def forward(self, x):
            for level in range(1, 7):
                warnings.warn(f"level {level}", stacklevel=level)
            return job.model(x)

    filters = list(warnings.filters)
    job.train(Warns(1, 1))  # each is shown once, unless the filters are touched
    print(warnings.filters == filters)


@scenario
def warnings_as_errors(job):
    warnings.simplefilter("error")
    job.train()


@scenario
def tracebacks_and_stacks(job):
    job.model.head.register_forward_hook(lambda *_: traceback.print_stack(file=sys.stdout))
    job.step()
    job.model.head._forward_hooks.clear()
    try:
        job.step(lambda x: job.model(x[:, :1]))
    except RuntimeError:
        job.train()
        traceback.print_exc(file=sys.stdout)


@scenario
def introspection(job):
    job.train()
    for function in (nn.Module.__call__, job.model.__call__, job.optimizer.step, torch.cuda.memory_stats):
        print(function.__module__, function.__qualname__, inspect.signature(function), inspect.getsourcefile(function))
    print(sorted(vars(nn.Module)), sys.exit.__name__, sys.exit.__doc__, inspect.signature(sys.exit))


@scenario
def process_state(job):
    gc.unfreeze()
    gc.set_threshold(500, 9, 8)
    held = bytearray(b"1") * (32 << 20)
    del held
    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    job.train()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >= highest)
    print([repr(signal.getsignal(number)).split(" at ")[0] for number in signal.valid_signals()])
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1), signal.getitimer(signal.ITIMER_REAL))
    print(gc.isenabled(), gc.get_threshold(), gc.get_debug(), gc.callbacks, gc.get_freeze_count(), gc.garbage)
    print(sys.excepthook, sys.unraisablehook, threading.excepthook, threading.stack_size(), tracemalloc.is_tracing())
    print(sys.getswitchinterval(), sys.getrecursionlimit(), sys.argv[1:], len(sys.meta_path))
    print([each for each in sys.path if os.path.dirname(each) != tempfile.gettempdir()])  # old torch adds one of those
    print(*sorted(name for name in os.environ if "MEMWATCH_" not in name), sep="\n")
    print(os.umask(0o22), os.nice(0))
    print(logging.root.handlers, logging.root.level, resource.getrlimit(resource.RLIMIT_NOFILE))
    print(torch.cuda.is_initialized(), torch.get_num_threads(), torch.is_grad_enabled())
    print(torch.multiprocessing.get_start_method(allow_none=True))


@scenario
def nothing_is_kept_alive(job):
    def train():
        model = harness.job.Net()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(9):
            batch = job.batch()
            output = model(batch)
            output.sum().backward()
            optimizer.step()
            job.step()
            print([reference() is not None for reference in references])
            references.extend(map(weakref.ref, (batch, output)))
        references.extend(map(weakref.ref, (model, model.head, model.head.weight, optimizer)))

    references = []
    gc.disable()  # so that a cycle of ours would keep what it holds
    train()
    print([reference() is not None for reference in references], gc.isenabled())


@scenario
def garbage_stays_uncollected(job):
    class Cycle:
        def __del__(self):
            print("collected")

    gc.disable()
    cycle = Cycle()
    cycle.itself = cycle
    del cycle
    job.train()
    print("before the collection")
    gc.collect(0)


@scenario
def variables_of_running_functions(job):
    def steps():
        yield job.train()
        yield sorted(locals())

    seen = locals()  # a snapshot, which a tracer or a reader of frames would refresh
    later = 1
    print(list(steps()), "later" in seen, later)


@scenario
def logging_set_up_late(job):
    handler = {"class": "logging.StreamHandler", "stream": "ext://sys.stderr"}
    logging.config.dictConfig({"version": 1, "handlers": {"all": handler}, "root": {"handlers": ["all"], "level": 1}})
    job.train()
    logging.getLogger("job").info("trained")


@scenario
def deep_recursion(job):
    def descend(depth):
        return descend(depth - 1) if depth else job.train()

    descend(sys.getrecursionlimit() - len(inspect.stack(0)) - 100)


@scenario
def mocked_clock_and_files(job):
    """As a job's own tests do."""
    with mock.patch("time.time", return_value=1e9), mock.patch("builtins.print") as printed:
        job.train()
    print(printed.call_count)


@scenario
def changed_folder_and_variables(job):
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir("../gone")
    with mock.patch.dict(os.environ, clear=True):
        job.train()
    os.chdir("..")
    Path("result").write_text("trained")


@scenario
def closed_descriptors(job):
    """The way to become a daemon. The job's files then get the numbers that memwatch had."""
    os.closerange(3, 256)
    job.files = [open(f"result-{number}", "w+", buffering=1) for number in range(24)]  # noqa: SIM115
    for file in job.files:
        file.write("epoch,loss\n" * 20)
    job.train()
    for file in job.files:
        print(file.tell(), file.write("the end\n"))


@scenario(needs=("sys:monitoring",))
def monitoring_tool(job):
    """What debuggers and coverage tools use from Python 3.12 on."""
    monitoring, lines = sys.monitoring, []
    for tool in (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID, monitoring.PROFILER_ID):
        monitoring.use_tool_id(tool, "job")
    monitoring.register_callback(tool, monitoring.events.LINE, lambda code, line: lines.append(line))
    monitoring.set_local_events(tool, harness.job.Net.forward.__code__, monitoring.events.LINE)
    job.train()
    print(lines)


@scenario
def calls_to_memwatch(job):
    """Where there is no memwatch they are left out, and nothing else changes."""
    memwatch = sys.modules.get("memwatch") or mock.Mock()
    for _ in range(2):
        memwatch.start()
        memwatch.diagnose()
        memwatch.report()
        job.train()
