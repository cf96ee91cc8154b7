"""Passes on to the job the signals that it did not get by itself."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from memwatch.cli.supervisor.process import RUNNING, STOPPED, state, take_next, take_pending
from memwatch.cli.supervisor.witness import Witness

# Slurm and systemd signal a job's processes one by one. This is how far apart the wrapper's and the witness's may be.
WINDOW_SECONDS = 0.5
_TICK_SECONDS = 0.25
_SENDER_SECONDS = 0.1
_SI_KERNEL = 0x80
_TERMINAL_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_TERMINAL_STOPS)


class _Signal(NamedTuple):
    """One that the wrapper or the witness got, and the other as yet did not."""

    number: int
    until: float
    sender: int = 0
    from_terminal: bool = False


class Relay:
    """Needs every signal blocked in every thread."""

    def __init__(self, job: int, witness: Witness | None, on_signal: Callable[[int], None]) -> None:
        self.witness, self._job, self._on_signal = witness, job, on_signal
        self._received: list[_Signal] = []
        self._witnessed: list[_Signal] = []

    def tick(self) -> None:
        """Returns at once when a child has ended or stopped."""
        timeout = min([_TICK_SECONDS, *(each.until - time.monotonic() for each in self._received)])
        if (info := take_next(timeout)) and not self._is_our_own(info):
            self._receive(info)
        now = time.monotonic()
        self._ask_witness()
        self._strike_out_pairs()
        if not signal.sigpending():
            self._witnessed = [each for each in self._witnessed if each.until > now]
        while self._received and self._received[0].until <= now:
            self._pass_on(self._received.pop(0))
        self._leave_group_with_job()

    def stop_with_job(self, number: int) -> None:
        """A shell takes the terminal back only when the process that it started has stopped."""
        if number in (signal.SIGTTIN, signal.SIGTTOU) and self._lend_terminal():
            return
        resumes = signal.SIGCONT in {*signal.sigpending(), *(each.number for each in self._received)}
        if resumes or not self.witness or state(self._job) not in (STOPPED, None):
            return
        self._drop_stops()
        self.witness.expect_stop()
        if number != signal.SIGSTOP:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _is_our_own(self, info: signal.struct_siginfo) -> bool:
        if info.si_code > 0:  # from the kernel: about our children, or our own CPU time
            return info.si_signo in (signal.SIGCHLD, signal.SIGXCPU)
        return info.si_pid in (os.getpid(), self.witness and self.witness.pid)

    def _receive(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        self._on_signal(number)
        if number < signal.SIGRTMIN:
            # Copies that come back to back are one, as they would be to the job: `timeout` signals us, then the group.
            deadline = time.monotonic() + _SENDER_SECONDS
            while state(info.si_pid) == RUNNING and time.monotonic() < deadline:
                time.sleep(0.001)
            self._ask_witness()  # first, or we might count two that it takes for one
            take_pending(frozenset([number]))
        from_terminal = info.si_code == _SI_KERNEL and number in _FROM_TERMINAL
        self._received.append(_Signal(number, time.monotonic() + WINDOW_SECONDS, info.si_pid, from_terminal))

    def _ask_witness(self) -> None:
        for number in self.witness.collect() if self.witness else ():
            self._witnessed.append(_Signal(number, time.monotonic() + WINDOW_SECONDS))
            if number == signal.SIGCONT:
                self._drop_stops()

    def _drop_stops(self) -> None:
        """One that came before a SIGCONT must not take effect after it."""
        self._received = [each for each in self._received if each.number not in _TERMINAL_STOPS]

    def _strike_out_pairs(self) -> None:
        for witnessed in list(self._witnessed):
            if pair := next((each for each in self._received if each.number == witnessed.number), None):
                self._received.remove(pair)
                self._witnessed.remove(witnessed)

    def _pass_on(self, received: _Signal) -> None:
        if received.sender == self._job:  # it meant whoever started it
            if os.getppid():
                os.kill(os.getppid(), received.number)
        elif self._job_has_own_group() and (received.from_terminal or received.number == signal.SIGCONT):
            os.killpg(self._job, received.number)
        elif not received.from_terminal:
            os.kill(self._job, received.number)

    def _job_has_own_group(self) -> bool:
        """As `timeout` makes. Without us the job would have led our group, and so stayed in it."""
        return os.getpgrp() == os.getpid() and os.getpgid(self._job) == self._job

    def _leave_group_with_job(self) -> None:
        if self.witness and self._job_has_own_group():
            os.setpgid(self.witness.pid, 0)

    def _lend_terminal(self) -> bool:
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if self._job_has_own_group() and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                os.tcsetpgrp(terminal.fileno(), self._job)
                os.killpg(self._job, signal.SIGCONT)
                return True
        return False
