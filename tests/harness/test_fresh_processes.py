"""What a fork of a prepared process cannot show: imports, new interpreters, and environments without memwatch."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from jobs import write_script

from harness.outcome import Outcome, differences, files_in
from harness.stage import DEADLINE_SECONDS, INHERITED_PATH, MEMWATCH, PACKAGE, environment, recorded_processes

pytestmark = pytest.mark.slow

WORKERS = """
    import os, sys, torch

    if __name__ == "__main__":
        model = torch.nn.Linear(4, 1)
        for how in sys.argv[1:]:
            for batch in torch.utils.data.DataLoader(torch.ones(8, 4), 4, num_workers=1, multiprocessing_context=how):
                print(how, model(batch).shape)
            if os.path.exists("../version-1"):
                os.rename("../version-1", "../version-2")
"""

FIRST_IMPORTS = """
    import importlib.util, os, sys, warnings
    print(importlib.util.find_spec("torch").name, "torch" in sys.modules, sys.argv, sys.path, sys.flags)
    warnings.simplefilter("error")
    import torch
    print(type(torch.__loader__), vars(torch.__loader__), [type(finder).__name__ for finder in sys.meta_path])
    os.closerange(3, 256)
    files = [open(f"result-{number}", "w", buffering=1) for number in range(4)]
    for file in files:
        print("epoch,loss,accuracy" * 4, file=file)
    torch.nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 4, 4))
    print([name for name in ("torch._dynamo", "numpy.random", "sympy") if name in sys.modules], input())
    warnings.filters.pop(0)
    files[0].write("only the interpreter's end flushes this")
"""

FORK = """
    import os, warnings, torch
    torch.nn.Linear(4, 1)(torch.ones(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if os.fork() == 0:
            os._exit(0)
    os.wait()
    print([each.category for each in caught])
"""

FORK_WARNS = pytest.mark.xfail(
    sys.version_info >= (3, 12), reason="a known difference: fork warns of memwatch's threads", strict=True
)

OTHER_PLATFORM = """
    import os, sys, torch, torch._dynamo
    del os.register_at_fork, os.fork
    sys.modules["fcntl"] = sys.modules["resource"] = None
    if sys.argv[1:]:
        import memwatch
        memwatch.start()
        memwatch.step()
        memwatch.stop()
    print(torch.nn.Linear(4, 1)(torch.ones(4)).shape)
"""


def outcome_of(command, folder, env):
    shutil.rmtree(work := folder / "work", ignore_errors=True)
    work.mkdir()
    options = {"input": "typed\n", "capture_output": True, "text": True, "timeout": DEADLINE_SECONDS}
    done = subprocess.run(command, cwd=work, env=env, **options)
    return Outcome(done.returncode, done.stdout, done.stderr, files_in(work))


def assert_unnoticed(bare, watched, env):
    assert bare.exit_status == 0, bare.stderr
    assert differences(bare, watched) == {}
    assert [(each["status"], each["degraded"]) for each in recorded_processes(env)] == [("finished", [])]


@pytest.fixture
def python_without_memwatch(tmp_path):
    """An environment with all the packages of this one but memwatch."""
    venv.create(tmp_path / "theirs", symlinks=True)
    (packages,) = (tmp_path / "theirs").glob("lib/python*/site-packages")
    folders = [Path(each).absolute() for each in sys.path if each in INHERITED_PATH or each.endswith("-packages")]
    for name, entry in {entry.name: entry for folder in reversed(folders) for entry in folder.glob("*")}.items():
        if "memwatch" not in name:
            (packages / name).symlink_to(entry)
    return tmp_path / "theirs" / "bin" / "python"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(FIRST_IMPORTS, id="first_imports"),
        pytest.param(FORK, id="fork", marks=FORK_WARNS),
    ],
)
def test_a_script(tmp_path, source):
    env, command = environment(tmp_path), [sys.executable, write_script(tmp_path, source)]
    assert_unnoticed(outcome_of(command, tmp_path, env), outcome_of([*MEMWATCH, "run", *command], tmp_path, env), env)


def test_workers_that_cannot_import_memwatch(tmp_path, python_without_memwatch):
    """The job has an environment of its own, and the cluster's memwatch is moved away after the first epoch."""
    write_script(tmp_path, WORKERS, "__main__.py")  # whose workers do not run it again, and so import torch late
    env, command = (
        environment(tmp_path) | {"PYTHONPATH": ""},
        [python_without_memwatch, tmp_path, "spawn", "forkserver"],
    )
    bare = outcome_of(command, tmp_path, env)
    shutil.copytree(PACKAGE, tmp_path / "version-1" / "memwatch")
    launcher = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('memwatch', None, '__main__')"
    watched = outcome_of([command[0], "-c", launcher, tmp_path / "version-1", "run", *command], tmp_path, env)
    assert_unnoticed(bare, watched, env)


def test_a_platform_that_cannot_be_watched(tmp_path):
    env, command = environment(tmp_path), [sys.executable, write_script(tmp_path, OTHER_PLATFORM)]
    bare, watched = outcome_of(command, tmp_path, env), outcome_of([*command, "watched"], tmp_path, env)
    assert bare.exit_status == 0, bare.stderr
    assert differences(bare, watched) == {}
    assert len(watched.stderr.splitlines()) == len(bare.stderr.splitlines()) + 1
