import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path, monkeypatch):
    """Each test records in its own folder, starts no service unless it asks, and finds this Python's commands."""
    for name in [name for name in os.environ if name.startswith("MEMWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MEMWATCH_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("MEMWATCH_SERVE", "0")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("MEMWATCH_SITE_CONFIG", os.devnull)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def small_disk(tmp_path):
    """MEMWATCH_DIR on a file system of 1 MiB."""
    folder = tmp_path / "state"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    yield folder
    while os.path.ismount(folder):
        subprocess.run(["umount", "--lazy", folder], check=True)
