"""Writes one process's recording."""

import errno
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from memwatch.interruptions import suppress_own
from memwatch.recording import layout, ownership
from memwatch.recording.lock import Lock, is_held
from memwatch.recording.model import History, Process, Status


class Writer:
    """Holds a folder under one root for a process, and keeps its files."""

    def __init__(self, root: Path, process: Process, taken: Sequence[Path] = ()) -> None:
        """Claims a folder. Sets the process's attempt, and moves its rank up while a live process has it.

        `taken` are the folders of the run's other processes under other roots, whose names are avoided too.
        """
        self.root, watched = root, layout.watched_folder(root, process["node"])
        self._link = watched / process["id"]
        # Built aside and renamed, so that no reader meets a recording without its lock and takes it for killed.
        self.folder = layout.run_folder(root, process["run"]) / f".{process['id']}"
        layout.make_private_folder(self.folder)
        try:
            self._lock = Lock(self.folder / layout.ALIVE_LOCK)
        except OSError:
            ownership.remove_recording(self.folder)
            raise
        try:
            self._claim(process, taken)
            layout.make_private_folder(watched)
            ownership.remove_link(self._link)
            self._link.symlink_to(os.path.relpath(self.folder, watched))
        except BaseException:
            self.discard()
            raise

    def write(self, process: Process, history: History | None = None) -> None:
        process["rank"], process["attempt"] = self.rank, self.attempt
        self._lock.renew()
        leading = dict.fromkeys(ownership.LEADING_KEYS)
        layout.write_json(self.folder / layout.PROCESS_FILE, leading | dict(process))
        if history is not None:
            self.write_history(history)

    def write_history(self, history: History) -> None:
        layout.write_json(self.folder / layout.HISTORY_FILE, history)

    def is_intact(self) -> bool:
        return os.path.islink(self._link) and self._lock.is_in_place()

    def close(self, unwritten_status: Status | None = None) -> None:
        """`unwritten_status` is how the process ended, if the last write did not get that into the snapshot."""
        if unwritten_status and self._lock.is_in_place():
            with suppress_own(OSError):
                self._lock.path = mark_ended(self.folder, unwritten_status)
        self._lock.release()

    def discard(self) -> None:
        ownership.remove_link(self._link)
        if self._lock.is_in_place():  # or the name may be another process's by now
            ownership.remove_recording(self.folder)
        self._lock.release()

    def _claim(self, process: Process, taken: Sequence[Path]) -> None:
        for self.rank in count(process["rank"]):
            for self.attempt in count(1):
                folder = self.folder.with_name(f"{self.rank}.{self.attempt}")
                namesakes = [folder, *(other for other in taken if other.name == folder.name)]
                if not any(map(os.path.lexists, namesakes)) and self._move_in(folder, process):
                    return
                if any(is_held(each / layout.ALIVE_LOCK) for each in namesakes):
                    break

    def _move_in(self, folder: Path, process: Process) -> bool:
        self.write(process)
        try:
            self.folder = self.folder.rename(folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        self._lock.path = folder / layout.ALIVE_LOCK
        return True


def mark_ended(folder: Path, status: Status) -> Path:
    """Notes a process's ending on a disk with no room for its snapshot."""
    mark = (folder / layout.ALIVE_LOCK).rename(folder / f"{layout.ENDED_PREFIX}{status}")
    os.truncate(mark, 0)
    return mark
