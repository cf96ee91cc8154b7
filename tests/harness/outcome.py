"""What can be seen of a finished job from outside, and how two of those differ."""

import difflib
import hashlib
import re
from dataclasses import dataclass

_OWN_MESSAGE = re.compile(r"(\w+:memwatch:)?memwatch: .*\n(  +\S.*\n)*", re.MULTILINE)
# The forks never free what they inherit, and triton's bindings list that at exit in no fixed order.
_LEAKED_BINDINGS = re.compile(r"^nanobind: leaked .*\n( - .*\n)*", re.MULTILINE)
_TIME_AND_PID_OF_TORCH_LOG = re.compile(r"^(\[?[IWE]\d{3,4}|[A-Z]+:\d{4}-\d\d-\d\d) [\d:.]+( [\d:]+)?", re.MULTILINE)
_MOST_LINES = 40


@dataclass
class Outcome:
    exit_status: int | str
    stdout: str
    stderr: str
    files: dict[str, str]


def files_in(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths}


def differences(bare, watched):
    """By channel."""
    before, after = _channels(bare), _channels(watched)
    return {name: _diff(before[name], after[name]) for name in before if before[name] != after[name]}


def _channels(outcome):
    stderr = outcome.stderr
    for noise in (_OWN_MESSAGE, _LEAKED_BINDINGS, _TIME_AND_PID_OF_TORCH_LOG):
        stderr = noise.sub("", stderr)
    return {
        "exit status": str(outcome.exit_status),
        "stdout": outcome.stdout,
        "stderr": stderr,
        "files": "\n".join(f"{name} {digest}" for name, digest in outcome.files.items()),
    }


def _diff(bare, watched):
    lines = list(difflib.unified_diff(bare.split("\n"), watched.split("\n"), "bare", "watched", n=1, lineterm=""))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    return "\n".join(line[:300] for line in lines)
