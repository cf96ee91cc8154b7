"""The processes that this node's service is responsible for, kept up to date cheaply."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memwatch.errors import MemwatchError
from memwatch.recording import layout, reader
from memwatch.recording.model import Process

# `memwatch run` knows its child's exit status, so it gets a moment to say how a vanished process ended.
_GRACE_SECONDS = 1.5

logger = logging.getLogger("memwatch")


class Watched(NamedTuple):
    folder: Path
    process: Process


class _Entry(NamedTuple):
    watched: Watched
    version: tuple[int, int]
    snapshot: str
    lock: Path


class Node:
    def __init__(self, root: Path, name: str) -> None:
        self.unreadable: set[str] = set()
        self._name = name
        self._links = layout.watched_folder(root, name)
        self._entries: dict[str, _Entry] = {}
        self._unlocked_since: dict[str, float] = {}
        self._lock = threading.Lock()

    def refresh(self) -> list[Watched]:
        """One bad recording never hides the others."""
        with self._lock:
            names = os.listdir(self._links) if self._links.is_dir() else []
            entries, unreadable = {}, set()
            for name in names:
                try:
                    entries[name] = self._read(name)
                except (MemwatchError, OSError) as error:
                    if not (self._links / name).exists():
                        self.forget(name)  # pruned or deleted
                        continue
                    unreadable.add(name)
                    if name not in self.unreadable:
                        logger.warning("%s", error)
            self._entries, self.unreadable = entries, unreadable
            return [entry.watched for entry in entries.values()]

    def has_live_strangers(self) -> bool:
        """Whether a running process has a recording that this version cannot read."""
        return any(layout.is_locked(self._links / name / layout.ALIVE_LOCK) for name in self.unreadable)

    def forget(self, process_id: str) -> None:
        with suppress(OSError):
            (self._links / layout.slug(process_id)).unlink()

    def _read(self, name: str) -> _Entry:
        entry = self._entries.get(name)
        stat = os.stat(entry.snapshot if entry else self._links / name / layout.PROCESS_FILE)
        if entry is None or entry.version != (stat.st_ino, stat.st_mtime_ns):
            folder = entry.watched.folder if entry else (self._links / name).resolve()
            watched = Watched(folder, reader.read_snapshot(folder))
            version = stat.st_ino, stat.st_mtime_ns
            entry = _Entry(watched, version, str(folder / layout.PROCESS_FILE), folder / layout.ALIVE_LOCK)
        if entry.watched.process["status"] != "running" or layout.is_locked(entry.lock):
            self._unlocked_since.pop(name, None)
        elif time.monotonic() - self._unlocked_since.setdefault(name, time.monotonic()) >= _GRACE_SECONDS:
            folder = entry.watched.folder
            return entry._replace(watched=Watched(folder, reader.settle(folder, self._name)))
        return entry
