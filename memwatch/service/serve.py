"""Starts the node's service if it gets the lock, and keeps it in place for as long as it is wanted."""

import logging
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from memwatch.errors import MemwatchError
from memwatch.recording import layout
from memwatch.service.address import withdraw
from memwatch.settings import Settings, load_settings

TICK_SECONDS = 2.0


class _AlreadyRunning(MemwatchError):
    pass


class _Terminated(BaseException):
    pass


def serve_for_jobs() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        with suppress(_AlreadyRunning):
            serve(load_settings(), until_idle=True, on_ready=lambda address: None)
    except MemwatchError as error:
        sys.exit(f"memwatch: {error}")


def serve(settings: Settings, until_idle: bool, on_ready: Callable[[str], None]) -> None:
    lock = _take_lock(settings)
    from memwatch.service.duties import Duties  # not before: of many that start at once, the losers leave cheaply

    duties = Duties(settings)
    try:
        signal.signal(signal.SIGTERM, _terminate)
        if not until_idle:
            on_ready(duties.listen())
        while not (until_idle and duties.may_leave()):
            if until_idle:
                duties.try_to_listen()
            duties.tick()
            time.sleep(TICK_SECONDS)
            if not lock.is_in_place():  # its folder was deleted
                if until_idle:
                    return  # the jobs start another
                lock, lost = _take_lock(settings), lock
                lost.release()
                duties.listen()
    except _Terminated:
        duties.hand_over()
    finally:
        if lock.is_in_place():
            withdraw(settings)
        lock.release()


def _take_lock(settings: Settings) -> layout.Lock:
    layout.make_private_folder(layout.node_folder(settings.dir, settings.node))
    try:
        lock = layout.Lock(layout.service_lock(settings.dir, settings.node))
    except (BlockingIOError, PermissionError) as error:
        if error.filename:  # the file could not be opened; POSIX allows either error for a lock that is held
            raise
        raise _AlreadyRunning(
            f"a service is already running for {settings.dir}; `memwatch status` links to it"
        ) from None
    withdraw(settings)  # what a killed service left
    return lock


def _terminate(_number: int, _frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler and a wrapper may each send one
    raise _Terminated
