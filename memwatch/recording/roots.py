"""The folders that may hold one MEMWATCH_DIR's files: itself, and private fallbacks for when it cannot be written."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from memwatch.interruptions import pass_on_interruption, suppress_own
from memwatch.recording import layout, ownership


def existing_roots(root: Path) -> list[Path]:
    """Where readers look."""
    return [root, *(folder for folder in _fallbacks(root) if _is_private(folder.parent) and os.path.isdir(folder))]


def writable_roots(root: Path) -> Iterator[Path]:
    """Where writers try, in order. A fallback is made only once the folders before it have been turned down."""
    yield root
    for folder in _fallbacks(root):
        with suppress_own(OSError):
            folder.parent.mkdir(mode=0o700)
        if _is_private(folder.parent):
            yield folder


def watched_links(root: Path, node: str) -> list[Path]:
    """A link to each recording that this node's service looks after, named by the process's id."""
    folders = [layout.watched_folder(each, node) for each in existing_roots(root)]
    return [folder / name for folder in folders for name in layout.names_in(folder) if ownership.is_link(folder / name)]


def _fallbacks(root: Path) -> list[Path]:
    # /tmp before TMPDIR, which a scheduler sets for one job alone. /dev/shm is there when the one disk is full.
    places = dict.fromkeys(os.path.normpath(place) for place in ("/tmp", os.environ.get("TMPDIR", ""), "/dev/shm"))
    name = layout.slug(ascii(os.fsencode(os.path.realpath(root)))[3:-1])  # the same in every locale
    return [Path(place, f"memwatch-{os.geteuid()}", name) for place in places if os.path.isabs(place)]


def _is_private(folder: Path) -> bool:
    """Anyone can make this name first, to read our files or to plant recordings for our service to post."""
    try:
        status = folder.lstat()
    except OSError as error:
        pass_on_interruption(error)
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
