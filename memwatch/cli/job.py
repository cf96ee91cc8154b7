"""A job under `memwatch run`: starting it, passing signals on, and seeing to its recordings when it ends."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import memwatch.agent
from memwatch.agent.identity import LAUNCH_VARIABLE
from memwatch.errors import MemwatchError
from memwatch.recording import layout, reader
from memwatch.recording.model import Process, Status
from memwatch.service.address import service_runs
from memwatch.service.launch import PYTHON_VARIABLE, ensure_service
from memwatch.service.node import Node, Watched
from memwatch.service.notifier import Notifier
from memwatch.settings import Settings
from memwatch.views.alert_text import alert_text

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_TICK_SECONDS = 2
_DELIVERY_SECONDS = 10

logger = logging.getLogger("memwatch")


class Job:
    def __init__(self, command: list[str], settings: Settings) -> None:
        self._settings, self._launch = settings, secrets.token_hex(8)
        self._node, self._notifier = Node(settings.dir, settings.node), Notifier()
        self._seen: dict[Path, Watched] = {}
        self._stop_requested = False
        self._child: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []
        for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the job must inherit
                signal.signal(number, self._pass_on)
        try:
            self._child = subprocess.Popen(_with_interpreter(command), env=self._environment(), close_fds=False)
        except OSError as error:
            raise MemwatchError(f"cannot run {command[0]}: {error.strerror}") from None
        for early in self._early_signals:
            self._child.send_signal(early)

    def wait(self) -> int:
        """The exit status, or minus the signal that killed it."""
        assert self._child
        while True:
            with suppress(subprocess.TimeoutExpired):
                return self._child.wait(_TICK_SECONDS)
            with suppress(OSError):
                own = self._look()
                if not service_runs(self._settings):
                    self._notifier.send(own)

    def wrap_up(self, exit_status: int) -> list[Process]:
        with suppress(OSError):
            self._look()
        own = []
        for folder, (_, before) in self._seen.items():
            try:
                if self._stop_requested:
                    _mark_stop(folder)
                own.append(
                    Watched(folder, reader.settle(folder, self._settings.node, self._ending(before, exit_status)))
                )
            except MemwatchError as error:
                logger.warning("%s", error)
        for _, process in own:
            for alert in process["alerts"]:
                if alert["kind"] == "killed":  # the one alert that the job could not log itself
                    logger.warning("%s", alert_text(alert))
        self._deliver(own)
        return sorted((watched.process for watched in own), key=reader.report_order)

    def _environment(self) -> dict[str, str]:
        if self._settings.disable:
            return dict(os.environ)
        boot = str(Path(memwatch.agent.__file__).parent / "boot")
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
            "MEMWATCH_DIR": str(self._settings.dir),
            LAUNCH_VARIABLE: self._launch,
            PYTHON_VARIABLE: sys.executable,
        }
        return os.environ | added

    def _look(self) -> list[Watched]:
        own = [watched for watched in self._node.refresh() if watched.process["launch"] == self._launch]
        self._seen = {folder: watched for folder, watched in self._seen.items() if folder.exists()}
        self._seen |= {watched.folder: watched for watched in own}
        return own

    def _ending(self, process: Process, exit_status: int) -> Status | None:
        """Only our own child's status is known."""
        if self._child is None or process["pid"] != self._child.pid or exit_status < 0:
            return None
        if exit_status == 0:
            return "finished"
        return "terminated" if self._stop_requested else "failed"

    def _deliver(self, own: list[Watched]) -> None:
        """The service may die with the job's cgroup, so this does not wait for it. A second copy changes nothing."""
        deadline = time.monotonic() + _DELIVERY_SECONDS
        if any(watched.process["alerts"] for watched in own):
            self._notifier = Notifier()
            self._notifier.send(own)
            self._notifier.wait()
        with suppress(OSError, subprocess.SubprocessError):
            if self._settings.serve and any(map(self._notifier.owes, own)):
                ensure_service(self._settings)
        while any(map(self._notifier.owes, own)) and time.monotonic() < deadline:
            time.sleep(0.2)
            self._notifier.send(own)
            self._notifier.wait()

    def _pass_on(self, number: int, _frame: object) -> None:
        if number in _STOP_SIGNALS:
            self._stop_requested = True
            # Marked first, or the service might take the process for killed.
            for link in layout.watched_folder(self._settings.dir, self._settings.node).glob("*"):
                with suppress(MemwatchError):
                    if reader.read_snapshot(link, tables=False)["launch"] == self._launch:
                        _mark_stop(link)
        if self._child is None:
            self._early_signals.append(number)
        elif not (number in _FROM_KEYBOARD and _in_foreground()):  # the terminal has told the job already
            self._child.send_signal(number)


def _with_interpreter(command: list[str]) -> list[str]:
    if not command[0].endswith(".py") or (shutil.which(command[0]) and not os.path.isfile(command[0])):
        return command
    if not os.path.isfile(command[0]):
        raise MemwatchError(f"cannot run {command[0]}: no such file")
    return [sys.executable, *command]


def _mark_stop(folder: Path) -> None:
    with suppress(OSError):
        (folder / layout.STOP_REQUESTED).touch(0o600)


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
