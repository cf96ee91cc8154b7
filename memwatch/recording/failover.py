"""Keeps a process recorded while MEMWATCH_DIR is full, read-only or missing."""

from pathlib import Path

from memwatch.interruptions import pass_on_interruption, suppress_own
from memwatch.recording import layout
from memwatch.recording.model import Process, Status
from memwatch.recording.roots import existing_roots, writable_roots
from memwatch.recording.writer import Writer


class FailoverWriter:
    """Writes each snapshot under the first root that takes it.

    A copy under a better root stays, locked, so that it can be taken up again. Readers go by the fresher copy.
    """

    def __init__(self, root: Path, files: dict[str, bytes]) -> None:
        """`files` is filled with whatever else is to be stored beside the snapshot."""
        self.current: Writer | None = None  # the one that was last written
        self.error: OSError | None = None  # why the last snapshot is not under MEMWATCH_DIR itself
        self._root, self._files = root, files
        self._writers: dict[Path, Writer] = {}
        self._written: dict[Path, Status] = {}
        self._status: Status = "running"
        self._asked_rank: int | None = None

    def write(self, process: Process) -> Writer:
        """Raises OSError if no root takes it."""
        # The rank changes if the job was watched by the clock before it set up its process group.
        if process["rank"] != self._asked_rank:
            self._discard(list(self._writers))
            self._asked_rank, self.current = process["rank"], None
        self._status, errors = process["status"], {}
        for root in writable_roots(self._root):
            try:
                self.current = self._write_under(root, process.copy())
            except OSError as error:
                pass_on_interruption(error)
                errors[root] = error.with_traceback(None)
                continue
            self.error, self._written[root] = errors.get(self._root), process["status"]
            self._discard([other for other in self._writers if other != root and other not in errors])
            return self.current
        raise errors[self._root]

    def store_files(self) -> None:
        for name in list(self._files):
            if self.current:
                layout.write_bytes(self.current.folder / name, self._files[name])
                del self._files[name]

    def close(self) -> None:
        while self._writers:
            root, writer = self._writers.popitem()
            writer.close(None if self._status in ("running", self._written.get(root)) else self._status)

    def _write_under(self, root: Path, process: Process) -> Writer:
        if root in self._writers and not self._writers[root].is_intact():
            self._discard([root])
        if root in self._writers:
            self._writers[root].write(process)
        else:
            if self.current:
                process["rank"] = self.current.rank
            self._writers[root] = Writer(root, process, self._others_folders(root, process["run"]))
        return self._writers[root]

    def _others_folders(self, root: Path, run: str) -> list[Path]:
        runs = [layout.run_folder(other, run) for other in existing_roots(self._root) if other != root]
        own = {writer.folder for writer in self._writers.values()}
        return [folder / name for folder in runs for name in layout.names_in(folder) if folder / name not in own]

    def _discard(self, roots: list[Path]) -> None:
        for writer in map(self._writers.pop, roots):
            # What is written only once moves along.
            for name in (layout.SNAPSHOT_FILE, layout.DELIVERED_FILE) if writer.is_intact() else ():
                with suppress_own(OSError):
                    self._files.setdefault(name, (writer.folder / name).read_bytes())
            writer.discard()
