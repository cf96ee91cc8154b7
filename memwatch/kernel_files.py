"""Reads the text files in which Linux gives its figures."""

from pathlib import Path

from memwatch.interruptions import suppress_own

V1_KILL_FILE, V2_KILL_FILE = "memory.oom_control", "memory.events"


def read_text(path: str | Path) -> str:
    """Empty if it cannot be read."""
    with suppress_own(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def read_numbers(path: str | Path) -> dict[str, int]:
    """A file of `name value` lines, with kB as bytes."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def read_kill_count(path: str) -> int | None:
    """How many processes of a cgroup the kernel has killed for lack of memory."""
    return read_numbers(path).get("oom_kill") if path.endswith((V1_KILL_FILE, V2_KILL_FILE)) else None
