"""Keeps the recording written and the node's service running. Called on the background thread."""

import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

from memwatch.agent.faults import log
from memwatch.recording import layout
from memwatch.recording.model import History, Process
from memwatch.recording.prune import prune
from memwatch.recording.writer import Writer
from memwatch.service.address import service_runs
from memwatch.service.launch import ensure_service
from memwatch.settings import Settings

_HISTORY_EVERY = 3  # snapshots
_MOST_QUICK_LAUNCHES = 10


class Recorder:
    def __init__(
        self,
        settings: Settings,
        describe: Callable[[], Process],
        history: Callable[[], History],
        files: dict[str, bytes],
    ) -> None:
        """`files` is filled with whatever else is to be stored beside the snapshot."""
        self.writer: Writer | None = None
        self.trouble: str | None = None
        self._settings, self._describe, self._history, self._files = settings, describe, history, files
        self.is_set_up = threading.Event()
        self._asked_rank = self._writes = self._launches = 0
        self._logged = False

    def record(self) -> float:
        """A full or read-only disk and a deleted folder are tried again, since they are often put right."""
        process = self._describe()
        try:
            self._write(process)
            self.trouble = None
        except OSError as error:
            self.trouble = f"recording is failing ({error})"
            if not self._logged:
                self._logged = True
                log(f"{self.trouble}; the job goes on, and alerts still come here")
        return 1

    def keep_service(self) -> float:
        try:
            if self.writer and self._settings.serve:
                self._launches = 0 if service_runs(self._settings) else self._launches + 1
                if self._launches == _MOST_QUICK_LAUNCHES:
                    log(f"the service does not start; see service.log under {self._settings.dir / 'nodes'}")
                ensure_service(self._settings)
        except OSError:  # the disk, which `record` tells of
            pass
        finally:
            self.is_set_up.set()
        return 6 if self._launches < _MOST_QUICK_LAUNCHES else 600

    def prune(self) -> float:
        with suppress(OSError):
            prune(self._settings.dir, self._settings.node, self._settings.keep)
        return 86400

    def close(self) -> None:
        with suppress(subprocess.SubprocessError):
            self.keep_service()  # a job that was over in a moment has alerts to deliver too
        if self.writer:
            self.writer.close()

    def _write(self, process: Process) -> None:
        # The rank changes if the job was watched by the clock before it set up its process group.
        if self.writer and (process["rank"] != self._asked_rank or not self.writer.is_intact()):
            self.writer.discard()
            self.writer = None
        if self.writer is None:
            self._asked_rank, self._writes = process["rank"], 0
            self.writer = Writer(self._settings.dir, process)
        for name in list(self._files):
            layout.write_bytes(self.writer.folder / name, self._files[name])
            del self._files[name]
        with_history = self._writes % _HISTORY_EVERY == 1 or process["status"] != "running"
        self._writes += 1
        self.writer.write(process, self._history() if with_history else None)
