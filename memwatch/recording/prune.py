"""Keeps MEMWATCH_DIR within its stated size."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from memwatch.errors import MemwatchError
from memwatch.recording import layout, ring

# A run this recent may be live on a node whose locks we cannot see, or have alerts still to deliver.
_SPARED_SECONDS = 86400
_EVERY_SECONDS = 3600


def prune(root: Path, node: str, keep_bytes: int) -> None:
    """Removes the oldest finished runs until the rest fit. At most once an hour, however many ranks start."""
    stamp = root / "pruned"
    with suppress(FileNotFoundError):
        if 0 <= time.time() - stamp.stat().st_mtime < _EVERY_SECONDS:
            return
    stamp.touch(0o600)
    runs = []
    for run in (root / "runs").iterdir():
        with suppress(OSError):  # another job is writing or pruning it
            files = [file.stat() for file in run.glob("*/*")]
            if any(run.glob(f"*/{layout.PROCESS_FILE}")):
                runs.append((max(file.st_mtime for file in files), sum(file.st_size for file in files), run))
    _drop_old_links(root, node)
    ring.remove_abandoned(_SPARED_SECONDS)
    excess = sum(size for _, size, _ in runs) - keep_bytes
    for changed, size, run in sorted(runs):
        if excess <= 0 or changed > time.time() - _SPARED_SECONDS:
            return
        if not any(map(layout.is_locked, run.glob(f"*/{layout.ALIVE_LOCK}"))):
            shutil.rmtree(run, ignore_errors=True)
            excess -= size


def _drop_old_links(root: Path, node: str) -> None:
    """The service's work, for nodes that run none: settling what was killed also frees its ring."""
    for link in layout.watched_folder(root, node).glob("*"):
        with suppress(OSError, MemwatchError, ImportError):
            age = time.time() - (link / layout.PROCESS_FILE).stat().st_mtime
            if age > _SPARED_SECONDS and not layout.is_locked(link / layout.ALIVE_LOCK):
                from memwatch.recording.reader import settle  # its libraries stay out of most jobs

                folder = link.resolve()
                link.unlink()
                settle(folder, node)
