"""Our faults are retried, and the job's exceptions are never taken for ours."""

import ctypes
import functools
import signal
import threading
from operator import methodcaller

import pytest

from memwatch.faults import FIRST_BACK_OFF, LONGEST_BACK_OFF, Faults
from memwatch.interruptions import suppress_own


def test_a_fault_is_logged_once_and_retried_ever_more_seldom_until_it_works(caplog):
    now, tries, rows = 0.0, [], {}
    faults = Faults(lambda: now)

    def work():
        tries.append(now)
        return rows["patient 4711"]

    while now < 3000:
        assert faults.guard("the table").run(work) is None
        now += FIRST_BACK_OFF
    assert tries[:4] == [0, 0.25, 0.75, 1.75] and tries[-1] - tries[-2] == LONGEST_BACK_OFF
    assert faults.describe() == ['the table is off (KeyError: "...")'] and len(caplog.records) == 1
    rows["patient 4711"], now = 7, tries[-1] + LONGEST_BACK_OFF
    assert faults.guard("the table").run(len, "other work") and faults.describe()
    assert (faults.guard("the table").run(work), faults.describe()) == (7, [])


def test_what_cannot_wait_is_tried_during_the_back_off():
    guard = Faults(lambda: 0.0).guard("recording")
    guard.run(lambda: 1 / 0)
    assert (guard.run(lambda: "written"), guard.run_anyway(lambda: "written")) == (None, "written")


def plain(number, frame):
    raise TimeoutError


def starred(*arguments):
    raise RuntimeError


def forgetful(number, frame):
    del number, frame
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    save_and_raise()


def rebinding(number, frame):
    frame = frame.f_back
    raise ValueError


def save_and_raise(*_):
    raise OSError(28, "No space left for the checkpoint")


class Trainer:
    def __call__(self, number, frame):
        raise AttributeError


HANDLERS = [plain, starred, forgetful, rebinding, Trainer(), functools.partial(save_and_raise, 1), lambda *_: 1 / 0]


@pytest.mark.parametrize("handler", HANDLERS)
def test_what_a_signal_handler_raises_passes_every_guard(handler):
    def interrupted():
        signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)

    faults, before = Faults(), signal.getsignal(signal.SIGUSR1)
    try:
        with pytest.raises(Exception) as raised, suppress_own(Exception):
            faults.guard("diagnosis").run(interrupted)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert raised.traceback[-1].path.name == "test_guards.py" and faults.describe() == []


def test_what_another_thread_throws_in_passes_too():
    class TimedOut(Exception):
        pass

    def throw(ident):
        began.wait()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(TimedOut))

    began, thread = threading.Event(), threading.Thread(target=throw, args=[threading.get_ident()])
    thread.start()
    with pytest.raises(TimedOut):
        Faults().guard("diagnosis").run(list, map(methodcaller("__call__"), [began.set, thread.join]))
    thread.join()


def test_what_the_jobs_log_handler_raises_does_not_pass():
    class Unreachable(Exception):
        pass

    def emit(handler, record):
        raise Unreachable

    faults = Faults()
    faults.guard("logging").run(emit, None, None)
    assert faults.describe() == ["logging is off (Unreachable: )"]
