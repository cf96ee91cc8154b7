"""The job's first process: starting it as it would have started, waiting for it, and ending as it did."""

import os
import resource
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from memwatch.cli.command import cannot_run, execute
from memwatch.cli.supervisor.process import ALL_SIGNALS, end_with_parent, ignore_signals, take_pending
from memwatch.cli.supervisor.relay import Relay
from memwatch.cli.supervisor.witness import Witness

_END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Child:
    """A running job. Make it on the main thread before any other starts, because they must all block signals."""

    def __init__(self, command: list[str], added: Mapping[str, str]) -> None:
        self.was_asked_to_end = False
        self.on_asked_to_end: Callable[[], object] = lambda: None
        self._end_signals = {number for number in _END_SIGNALS if signal.getsignal(number) != signal.SIG_IGN}
        self.pid = _start(command, added)
        with suppress(OSError):
            Path("/proc/self/comm").write_text("memwatch")  # or `pkill python` would find both the job and us
        try:
            witness = Witness(self.pid, command)
        except OSError:  # no more processes; a signal twice is better than none
            witness = None
        self._relay = Relay(self.pid, witness, self._note)

    def wait(self) -> int:
        """The exit status, or minus the signal that killed it. From then on signals have nobody to go to."""
        status = None
        while status is None:
            with suppress(OSError, MemoryError):
                self._relay.tick()
            status = self._reap()
        for number in [-status, *(info.si_signo for info in take_pending())]:
            self._note(number)
        if self._relay.witness:
            self._relay.witness.dismiss()
        ignore_signals()
        return status

    def _reap(self) -> int | None:
        """Any child: as a container's first process, we inherit its orphans."""
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = change
            if pid == self.pid and os.WIFSTOPPED(status):
                with suppress(OSError):
                    self._relay.stop_with_job(os.WSTOPSIG(status))
            elif pid == self.pid:
                return os.waitstatus_to_exitcode(status)
            elif self._relay.witness and pid == self._relay.witness.pid and not os.WIFSTOPPED(status):
                self._relay.witness = None
        return None

    def _note(self, number: int) -> None:
        if number in self._end_signals:
            self.was_asked_to_end = True
            self.on_asked_to_end()


def release_descriptors(still_needed: Path | None = None) -> None:
    """Lets go of what the job inherited, bar standard error, so that a pipe closes when the job closes it."""
    with suppress(OSError), open(os.devnull, "r+b", buffering=0) as nothing:
        for number in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                needed = (
                    still_needed and still_needed.exists() and os.path.samestat(os.fstat(number), still_needed.stat())
                )
                if number != 2 and os.get_inheritable(number) and not needed:
                    os.dup2(nothing.fileno(), number)


def exit_as(status: int) -> NoReturn:
    """Dies as the job did. Python's own exit is skipped: it changes the status if standard error is full or closed."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
        if -status in ALL_SIGNALS:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)  # which does nothing to a container's first process
    os._exit(shell_status(status))


def shell_status(status: int) -> int:
    return 128 - status if status < 0 else status


def _start(command: list[str], added: Mapping[str, str]) -> int:
    wrapper = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would lose the job's status
    errors, to_wrapper = os.pipe()
    if not (pid := os.fork()):
        try:
            end_with_parent(wrapper)
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            execute(command, added)
        except OSError as error:
            os.write(to_wrapper, str(error.errno).encode())
        finally:
            os._exit(127)
    os.close(to_wrapper)
    with open(errors, "rb") as pipe:
        if number := pipe.read():
            os.waitpid(pid, 0)
            raise cannot_run(command, int(number))
    return pid
