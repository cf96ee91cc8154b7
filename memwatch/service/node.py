"""The processes that this node's service is responsible for, kept up to date cheaply."""

import logging
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import msgspec

from memwatch.errors import MemwatchError
from memwatch.recording import layout, reader
from memwatch.recording.model import FORMAT, Process

# `memwatch run` knows its child's exit status, so it gets a moment to say how a vanished process ended.
GRACE_SECONDS = 1.5
# Of a process's shapes and of its convolutions, only the dearest are held and exported.
MOST_ROWS = 10

_KEPT_ROWS = {"shapes": slice(MOST_ROWS), "convolutions": slice(MOST_ROWS), "recent_steps": slice(-1, None)}
_DECODERS = {name: msgspec.json.Decoder(kind) for name, kind in get_type_hints(Process).items()}
_OBJECT, _LIST = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(list[msgspec.Raw])
_NEWS = ("format", "id", "status", "updated_at", "alerts")  # what cannot wait for the next scrape

logger = logging.getLogger("memwatch")


class Watched(NamedTuple):
    folder: Path
    process: Process


class _Recording:
    def __init__(self, folder: Path, node: str) -> None:
        self.folder, self._node = folder, node
        self.process: Process | None = None  # None if it cannot be read
        self.unlocked_since: float | None = None
        self.lock, self._file = folder / layout.ALIVE_LOCK, os.path.join(folder, layout.PROCESS_FILE)
        self._version: tuple[int, int] | None = None
        self._has_readings = self._logged = False

    def update(self, readings: bool) -> None:
        try:
            self._read(readings)
            self._notice_kill()
            if readings and self.process and self.process["status"] == "running":
                self.process = self.process.copy()
                reader.add_progress(self.process, last=1)
        except (MemwatchError, OSError, ValueError) as error:
            self.process = None
            if not self._logged and self.folder.exists():
                self._logged = True
                logger.warning("skipping a recording: %s", error)

    def _read(self, readings: bool) -> None:
        stat = os.stat(self._file)
        version = stat.st_ino, stat.st_mtime_ns
        if version == self._version and (not readings or (self._has_readings and self.process)):
            return
        self._version, self._has_readings = version, readings
        if stat.st_size > reader.LARGEST_FILE or not self._skim(_DECODERS if readings else _NEWS):
            self._keep(reader.read_snapshot(self.folder))

    def _skim(self, names: Iterable[str]) -> bool:
        """Decodes only what is kept of a process that was running and still is: several times cheaper than all."""
        if not self.process or self.process["status"] != "running":
            return False
        with suppress(msgspec.DecodeError, KeyError, RecursionError), open(self._file, "rb", buffering=0) as file:
            texts: dict[str, Any] = _OBJECT.decode(file.read())
            for name in _KEPT_ROWS.keys() & names:
                texts[name] = b"[%b]" % b",".join(_LIST.decode(texts[name])[_KEPT_ROWS[name]])
            fields: Any = {name: _DECODERS[name].decode(texts[name]) for name in names}
            if (fields["format"], fields["id"], fields["status"]) == (FORMAT, self.process["id"], "running"):
                self.process = self.process | fields
                return True
        return False

    def _notice_kill(self) -> None:
        if not self.process or self.process["status"] != "running" or layout.is_locked(self.lock):
            self.unlocked_since = None
        elif self.unlocked_since is None:
            self.unlocked_since = time.monotonic()
        elif time.monotonic() - self.unlocked_since >= GRACE_SECONDS:
            self._keep(reader.settle(self.folder, self._node))

    def _keep(self, process: Any) -> None:
        self.process = process | {name: process[name][rows] for name, rows in _KEPT_ROWS.items()}
        self._has_readings = True


class Node:
    def __init__(self, root: Path, name: str) -> None:
        self._name = name
        self._links = layout.watched_folder(root, name)
        self._recordings: dict[str, _Recording] = {}
        self._lock = threading.Lock()

    def refresh(self, readings: bool = False) -> list[Watched]:
        """Status and alerts are current; the rest only with `readings`. One bad recording never hides the others."""
        with self._lock:
            try:
                names = os.listdir(self._links)
            except OSError:
                names = []
            recordings = {}
            for name in names:
                recording = self._recordings.get(name)
                if recording:
                    recording.update(readings)
                # A process that changes rank, or whose folder was deleted, moves its recording.
                if not (recording and recording.process and recording.process["id"] == name):
                    recording = self._follow(name, recording, readings)
                if recording:
                    recordings[name] = recording
            self._recordings = recordings
            return [Watched(each.folder, each.process) for each in recordings.values() if each.process]

    def count_unreadable(self) -> int:
        return sum(each.process is None for each in self._recordings.values())

    def has_live_strangers(self) -> bool:
        """Whether a running process has a recording that this version cannot read."""
        with suppress(OSError):
            return any(each.process is None and layout.is_locked(each.lock) for each in self._recordings.values())
        return False

    def has_unsettled(self) -> bool:
        """Whether a process has vanished and its grace is not over."""
        return any(each.unlocked_since for each in self._recordings.values())

    def forget(self, process_id: str) -> None:
        with suppress(OSError):
            (self._links / layout.slug(process_id)).unlink()

    def _follow(self, name: str, known: _Recording | None, readings: bool) -> _Recording | None:
        folder = Path(os.path.realpath(self._links / name))
        recording = known if known and known.folder == folder else _Recording(folder, self._name)
        if recording is not known:
            recording.update(readings)
        if not os.path.exists(folder) or (recording.process and recording.process["id"] != name):
            self.forget(name)  # pruned, and perhaps another's by now
            return None
        return recording
