"""Reads recordings, live or ended, into the one model that every view shows."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast, get_type_hints

import msgspec

from memwatch.errors import MemwatchError
from memwatch.kernel_files import read_kill_count
from memwatch.recording import layout, ring
from memwatch.recording.ending import end, end_vanished
from memwatch.recording.model import FORMAT, History, Process, Status

LARGEST_FILE = 16 << 20
# A live process rewrites its snapshot far more often. Its lock may not show from another node.
_SILENT_SECONDS = 300
# A rise in the cgroup's OOM kills that is first seen later than this may be another process's.
_KILL_EVIDENCE_SECONDS = 60

T = TypeVar("T")
# Nearly all of a snapshot's size, and not needed of a process that is only listed.
_TABLES = ("shapes", "convolutions", "recent_steps")
_OUTLINE_FIELDS = {name: kind for name, kind in get_type_hints(Process).items() if name not in _TABLES}
_Outline = TypedDict("_Outline", _OUTLINE_FIELDS)  # type: ignore[misc]


class _Versioned(msgspec.Struct):
    format: int


def read_snapshot(folder: Path, tables: bool = True) -> Process:
    """The process as last written, whether or not it is still alive."""
    path = folder / layout.PROCESS_FILE
    content = _content(path)
    version = _decode(path, content, _Versioned).format
    if version > FORMAT:
        raise MemwatchError(f"{path}: format {version} is newer than this memwatch's ({FORMAT}); upgrade memwatch")
    if b'"worst_severity"' not in content:
        with suppress(TypeError, KeyError, msgspec.DecodeError):
            whole = msgspec.json.decode(content)
            for alert in whole["alerts"]:
                alert["worst_severity"] = alert["severity"]
            content = msgspec.json.encode(whole)
    if tables:
        return _decode(path, content, Process)
    outline: Any = _decode(path, content, _Outline)
    return cast(Process, outline | {name: [] for name in _TABLES})


def read_history(folder: Path) -> History:
    path = folder / layout.HISTORY_FILE
    return _decode(path, _content(path), History) if path.exists() else {}


def read_process(folder: Path, node: str, tables: bool = True) -> Process:
    """The process as it is now, seen from `node`."""
    # The lock first: a process that has just ended wrote its status before it let go.
    locked = layout.is_locked(folder / layout.ALIVE_LOCK)
    process = read_snapshot(folder, tables)
    if process["status"] != "running":
        return process
    has_vanished = not locked and (process["node"] == node or time.time() - process["updated_at"] > _SILENT_SECONDS)
    if has_vanished and not tables:  # its last steps tell how it ended
        return read_process(folder, node)
    if process["node"] == node:
        add_progress(process, ring.SLOTS if tables else 0)
    if has_vanished:
        stop_requested = (folder / layout.STOP_REQUESTED).exists()
        end_vanished(process, stop_requested, process["node"] == node and _was_oom_killed(process))
    return process


def add_progress(process: Process, last: int = ring.SLOTS) -> None:
    """Brings a running process of this node up to its very last step."""
    if progress := ring.read_file(process["ring_file"], last):
        process["steps"], process["in_flight"], process["recent_steps"] = progress


def settle(folder: Path, node: str, exited_as: Status | None = None) -> Process:
    """Reads the process and, if it has vanished, stores that ending while the evidence is fresh.

    `exited_as` is what its parent saw, which beats what could be inferred.
    """
    process = read_process(folder, node)
    if exited_as and process["status"] in ("finished", "killed") and process["status"] != exited_as:
        process["alerts"] = [alert for alert in process["alerts"] if alert["kind"] != "killed"]
        end(process, exited_as)
    elif process["status"] == "running" or process["ring_file"] is None:
        return process
    ring_file, process["ring_file"] = process["ring_file"], None
    with suppress(OSError):  # on a full or read-only disk the next reader infers the same again
        layout.write_json(folder / layout.PROCESS_FILE, process)
        ring.remove_file(ring_file)
    return process


def run_folders(root: Path) -> list[Path]:
    """Most recently started first."""
    changed = {}
    for run in (root / "runs").glob("*"):
        with suppress(OSError):
            if next(process_folders(run), None):
                changed[run] = run.stat().st_mtime_ns
    return sorted(changed, key=changed.__getitem__, reverse=True)


def process_folders(run: Path) -> Iterator[Path]:
    return run.glob("[0-9]*.[0-9]*")


def find_run(root: Path, name: str | None) -> Path:
    """The named run, or the latest."""
    if name is not None and next(process_folders(layout.run_folder(root, name)), None):
        return layout.run_folder(root, name)
    if name is None and (runs := run_folders(root)):
        return runs[0]
    if name is None:
        raise MemwatchError(f"no run is recorded in {root}; start one with `memwatch run train.py`")
    raise MemwatchError(f"no run named {name!r} in {root}; `memwatch status` lists the runs")


def read_what_opens(run: Path, node: str, tables: bool = True) -> tuple[dict[Path, Process], list[str]]:
    """The run's processes by folder, and a line for each that cannot be read."""
    processes, errors = {}, []
    for folder in process_folders(run):
        try:
            processes[folder] = read_process(folder, node, tables)
        except MemwatchError as error:
            errors.append(str(error))
    return in_order(processes), errors


def in_order(processes: dict[Path, Process]) -> dict[Path, Process]:
    return dict(sorted(processes.items(), key=lambda item: report_order(item[1])))


def report_order(process: Process) -> tuple[int, int]:
    """By rank, its newest attempt first."""
    return process["rank"], -process["attempt"]


def _was_oom_killed(process: Process) -> bool:
    counter = process["kill_counter"]
    if counter is None or time.time() - process["updated_at"] > _KILL_EVIDENCE_SECONDS:
        return False
    return (read_kill_count(counter["file"]) or 0) > counter["count"]


def _content(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_FILE or not path.is_file():
            raise MemwatchError(f"{path}: not a memwatch recording: those are files of at most 16 MiB")
        return path.read_bytes()
    except OSError as error:
        raise MemwatchError(f"{path}: {error.strerror}") from None


def _decode(path: Path, content: bytes, kind: type[T]) -> T:
    try:
        decoded: T = msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MemwatchError(f"{path}: torn, or not a memwatch recording: {error}") from None
    return decoded
