"""The real limit on the host's memory: the tightest cgroup up the tree, or the machine."""

from pathlib import Path
from typing import NamedTuple

from memwatch.recording.model import KillCounter


class Usage(NamedTuple):
    used: int  # what cannot be reclaimed: page cache is left out
    limit: int


class _Version(NamedTuple):
    limit_file: str
    kill_file: str
    unreclaimable: tuple[str, str]


_V1 = _Version("memory.limit_in_bytes", "memory.oom_control", ("total_rss", "total_shmem"))
_V2 = _Version("memory.max", "memory.events", ("anon", "shmem"))


def read_numbers(path: str | Path) -> dict[str, int]:
    """A kernel file of `name value` lines, with kB as bytes. Empty if it cannot be read."""
    rows = (line.split() for line in _text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def read_kill_count(path: str) -> int | None:
    return read_numbers(path).get("oom_kill") if path.endswith((_V1.kill_file, _V2.kill_file)) else None


class HostLimit:
    def __init__(self, proc: str = "/proc") -> None:
        self._proc = Path(proc)
        self._version, self._groups = _find_groups(self._proc)
        limits = {group: _text(group / self._version.limit_file).strip() for group in self._groups}
        machine = read_numbers(self._proc / "meminfo").get("MemTotal", 1 << 62)
        self._limits = {group: int(text) for group, text in limits.items() if text.isdecimal() and int(text) < machine}

    def usage(self) -> Usage | None:
        """Of whichever limit leaves the least room."""
        usages = []
        for group, limit in self._limits.items():
            if stat := read_numbers(group / "memory.stat"):
                usages.append(Usage(sum(stat.get(name, 0) for name in self._version.unreclaimable), limit))
        machine = read_numbers(self._proc / "meminfo")
        if "MemAvailable" in machine:
            usages.append(Usage(machine["MemTotal"] - machine["MemAvailable"], machine["MemTotal"]))
        return min(usages, key=lambda usage: usage.limit - usage.used, default=None)

    def kill_counter(self) -> KillCounter | None:
        for group in self._groups:
            file = str(group / self._version.kill_file)
            if (count := read_kill_count(file)) is not None:
                return KillCounter(file=file, count=count)
        return None


def _text(path: str | Path) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _find_groups(proc: Path) -> tuple[_Version, list[Path]]:
    """This process's memory cgroup and its ancestors. A hybrid system mounts v2 but keeps the controller on v1."""
    memberships = [line.split(":", 2) for line in _text(proc / "self/cgroup").splitlines()]
    on_v1 = [path for _, controllers, path in memberships if "memory" in controllers.split(",")]
    paths = on_v1 or [path for _, controllers, path in memberships if not controllers]
    for mount in _text(proc / "self/mountinfo").splitlines() if paths else ():
        fields = mount.split()
        root, mounted_at, (kind, *_, options) = fields[3], Path(fields[4]), fields[fields.index("-") + 1 :]
        if (kind == "cgroup" and "memory" in options.split(",")) if on_v1 else kind == "cgroup2":
            own = Path(paths[0])
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            return _V1 if on_v1 else _V2, [mounted_at / part for part in (inside, *inside.parents)]
    return _V2, []
