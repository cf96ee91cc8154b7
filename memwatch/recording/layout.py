"""Where things lie under MEMWATCH_DIR, and the file operations that every side shares.

runs/RUN/RANK.ATTEMPT/   process.json, history.json, alive.lock, and after an OOM a snapshot for PyTorch's viewer
nodes/NODE/              service.lock, service.json, and watched/: links to the processes to serve
targets/NODE.json        the service's address, for Prometheus's file discovery
"""

import errno
import fcntl
import json
import os
import re
import threading
import zlib
from pathlib import Path

PROCESS_FILE = "process.json"
HISTORY_FILE = "history.json"
ALIVE_LOCK = "alive.lock"
SNAPSHOT_FILE = "oom-snapshot.pickle"
STOP_REQUESTED = "stop-requested"

# Closing any descriptor of a file drops this process's POSIX lock on it, so our own locks are never probed.
_own_locks: set[tuple[int, int]] = set()
os.register_at_fork(after_in_child=_own_locks.clear)


def slug(name: str) -> str:
    """A file name for any text: the text itself where that is safe."""
    safe = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:80]
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


def run_folder(root: Path, run: str) -> Path:
    return root / "runs" / slug(run)


def node_folder(root: Path, node: str) -> Path:
    return root / "nodes" / slug(node)


def watched_folder(root: Path, node: str) -> Path:
    return node_folder(root, node) / "watched"


def service_lock(root: Path, node: str) -> Path:
    return node_folder(root, node) / "service.lock"


def make_private_folder(path: Path) -> None:
    """Unlike `mkdir(parents=True)`, gives the missing parents the mode too."""
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))


def write_bytes(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer is killed."""
    draft = f"{path}.{os.getpid()}.{threading.get_ident()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def write_output(path: Path, text: str) -> None:
    """A file that the user asked for. It quotes their source, so it starts private; it may be a pipe."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
        file.write(text)


class Lock:
    """A POSIX lock: the kernel drops it when the process dies, and forks do not inherit it."""

    def __init__(self, path: Path) -> None:
        """Raises BlockingIOError if another process has it."""
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.renew()
        except OSError:
            os.close(self._descriptor)
            raise
        self._file = _identity(os.fstat(self._descriptor))
        _own_locks.add(self._file)

    def renew(self) -> None:
        """Takes it again, in case the job has opened and closed the file, as a backup of its folder would."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_in_place(self) -> bool:
        """False once its file has been deleted."""
        return os.fstat(self._descriptor).st_nlink > 0

    def release(self) -> None:
        _own_locks.discard(self._file)
        os.close(self._descriptor)


def is_locked(path: Path) -> bool:
    try:
        if _identity(os.stat(path)) in _own_locks:
            return True
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
        return False
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    finally:
        os.close(descriptor)


def _identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino
