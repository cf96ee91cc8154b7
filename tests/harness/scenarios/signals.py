"""The job gets each signal once, and every exception that its handlers raise."""

import functools
import itertools
import os
import random
import signal
import sys
import time
import traceback

import torch

from harness.scenario import NEW_SHAPE, scenario

TRIALS = 100


class Preempted(Exception):
    pass


def interrupt_at_random_moments(job, kinds, install):
    """`install` gets a function that raises, and makes a handler of it.

    torch and Python swallow some exceptions themselves, so only those count that are raised with memwatch on the stack.
    """

    def fail(*arguments):
        nonlocal error, inside_memwatch
        frames = traceback.walk_stack(arguments[-1])
        inside_memwatch = any(frame.f_globals.get("__name__", "").startswith("memwatch") for frame, _ in frames)
        error = next(kinds)()
        raise error

    kinds, moments, sizes = itertools.cycle(kinds), random.Random(0), random.Random(1)
    sys.unraisablehook = lambda unraisable: None
    job.learn(0.0)
    for _ in range(TRIALS):
        error, inside_memwatch, caught = None, False, None
        install(fail)
        try:
            # Mostly within a step or two, and sometimes late enough to land deep inside a census.
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * 100 ** moments.random())
            while error is None:
                job.step(size=sizes.randrange(5, 40) if job.situation == NEW_SHAPE else None)
        except BaseException as arrived:
            caught = arrived
        if inside_memwatch and caught is not error:
            print(f"{caught!r} arrived in place of", *traceback.format_exception(error))
        torch.set_grad_enabled(True)


@scenario
def handler_raises(job):
    errors = [Preempted, KeyboardInterrupt, SystemExit]
    interrupt_at_random_moments(job, errors, lambda fail: signal.signal(signal.SIGALRM, fail))


@scenario
def handler_raises_what_we_expect_ourselves(job):
    # Not KeyError or AttributeError: Python's own library catches those wherever it looks something up.
    errors = [TimeoutError, RuntimeError, ValueError, OSError, TypeError]
    interrupt_at_random_moments(job, errors, lambda fail: signal.signal(signal.SIGALRM, functools.partial(fail, 1)))


@scenario
def handler_removes_itself_and_raises(job):
    def install(fail):
        def once(number, frame):
            signal.signal(number, signal.SIG_IGN)
            fail(frame)

        signal.signal(signal.SIGALRM, once)

    interrupt_at_random_moments(job, [Preempted, TimeoutError], install)


@scenario
def handler_uses_the_model(job):
    """It validates and saves, wherever the step has got to."""

    def validate(*_):
        with torch.no_grad():
            done.append(job.model(job.batch(2)))
        torch.optim.SGD([torch.ones(1)]).step()

    done = []
    job.learn(0.0)
    signal.signal(signal.SIGALRM, validate)
    for trial in range(TRIALS // 2):
        signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + trial % 20))
        while len(done) <= trial:
            job.step(size=4)
    print(len(done))


@scenario
def signal_that_the_job_waits_for(job):
    """A thread of memwatch's that has not blocked it would take it, and die of it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    job.train()
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.02)
    job.step()
    print(signal.sigpending(), signal.sigwait([signal.SIGUSR1]))


@scenario
def each_signal_once(job):
    seen = []
    signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    job.model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM) if not seen else None)
    job.train()
    print(seen)
