"""Writes one process's recording."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

from memwatch.recording import layout
from memwatch.recording.model import History, Process


class Writer:
    def __init__(self, root: Path, process: Process) -> None:
        """Claims a folder. Sets the process's attempt, and moves its rank up while a live process has it."""
        run = layout.run_folder(root, process["run"])
        # Built aside and renamed, so that no reader meets a recording without its lock and takes it for killed.
        draft = run / f".{process['id']}"
        layout.make_private_folder(draft)
        self._lock = layout.Lock(draft / layout.ALIVE_LOCK)
        try:
            self.folder = _claim(draft, process)
            self.rank, self.attempt = process["rank"], process["attempt"]
            watched = layout.watched_folder(root, process["node"])
            layout.make_private_folder(watched)
            self._link = watched / process["id"]
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(os.path.relpath(self.folder, watched))
        except OSError:
            self._lock.release()
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def write(self, process: Process, history: History | None = None) -> None:
        process["rank"], process["attempt"] = self.rank, self.attempt
        self._lock.renew()
        if history is not None:
            layout.write_json(self.folder / layout.HISTORY_FILE, history)
        layout.write_json(self.folder / layout.PROCESS_FILE, process)

    def is_intact(self) -> bool:
        return self._link.is_symlink() and self._lock.is_in_place()

    def close(self) -> None:
        self._lock.release()

    def discard(self) -> None:
        self._link.unlink(missing_ok=True)
        if self._lock.is_in_place():  # or the name may be another process's by now
            shutil.rmtree(self.folder, ignore_errors=True)
        self.close()


def _claim(draft: Path, process: Process) -> Path:
    while True:
        folders = (draft.with_name(f"{process['rank']}.{attempt}") for attempt in count(1))
        for attempt, folder in enumerate(folders, start=1):
            if not folder.exists():
                process["attempt"] = attempt
                layout.write_json(draft / layout.PROCESS_FILE, process)
                try:
                    return draft.rename(folder)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
            if layout.is_locked(folder / layout.ALIVE_LOCK):
                break
        process["rank"] += 1
