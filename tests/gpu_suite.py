"""`make wheels` and `make test-gpu`: the doctor, the harness and the CUDA cases, on a machine with no network.

It needs Python 3.11 or later, and changes nothing in that Python's environment, where memwatch need not be installed.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import tomllib

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"
CASES = "tests/cases/cuda"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
NEEDED = ("torch", "numpy", "pip", "pytest", "xdist", "hypothesis")
MOST_WORKERS = 8  # each has a context or two on the GPU


def requirements():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [each for each in listed if not re.match(r"torch\b", each)]


def download(python_version, machine):
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    options = ["--only-binary=:all:", f"--python-version={python_version}", *platforms, f"--dest={WHEELS}"]
    return subprocess.call([*PIP, "download", *options, *requirements()])


def install_missing(folder):
    """Only those, so that the environment's other libraries keep the versions that they work with."""
    plan = [*PIP, "install", "--no-index", f"--find-links={WHEELS}", "--break-system-packages", "--dry-run"]
    done = subprocess.run([*plan, "--report=-", *requirements()], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"Run `make wheels` on a machine with a network, and bring {WHEELS.name}/ along.")
    files = [url2pathname(urlsplit(each["download_info"]["url"]).path) for each in json.loads(done.stdout)["install"]]
    print("From wheels:", ", ".join(Path(file).name for file in files) or "nothing", flush=True)
    if files:
        subprocess.run([*PIP, "install", "--no-index", "--no-deps", f"--target={folder}", *files], check=True)


def make_environment(folder):
    """Links to this Python's libraries and to the tree's memwatch, with what is missing from wheels."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    install_missing(packages)
    sources = [Path(each) for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]
    for entry in [ROOT / "memwatch", *(entry for source in sources for entry in source.glob("*"))]:
        if not os.path.lexists(packages / entry.name):
            (packages / entry.name).symlink_to(entry)
    command = folder / "bin/memwatch"
    command.write_text(f"#!{folder}/bin/python\nfrom memwatch.cli.main import main\nmain()\n")
    command.chmod(0o755)


def has_gpu(environment):
    code = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.call(["python", "-c", code], env=environment) == 0


def runnable_cases():
    names = json.loads((ROOT / CASES / "expected.json").read_text())
    left_out = [name for name in names if "torchvision" in (ROOT / CASES / name).read_text()]
    if not left_out or find_spec("torchvision"):
        return []  # which means all
    print("Skipped, for lack of torchvision:", ", ".join(left_out), flush=True)
    return [name for name in names if name not in left_out]


def run(scratch):
    began = time.monotonic()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; name another with `make test-gpu PYTHON=...`")
    make_environment(scratch / "env")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MEMWATCH_")} | {
        "PATH": f"{scratch / 'env/bin'}{os.pathsep}{os.environ['PATH']}",
        "MEMWATCH_CONFIG": os.devnull,
        "MEMWATCH_DIR": str(scratch / "recordings"),
        "OMP_NUM_THREADS": "1",
        # Hundreds of processes import torch, and the environment may have no bytecode.
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    is_real = has_gpu(environment)
    environment |= {"REAL_GPU": "1"} if is_real else {}
    on_gpu = [] if is_real else ["tests/cudasim/run", "--"]
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    stages = {
        "doctor": [*on_gpu, "memwatch", "doctor"],
        "cases": [*on_gpu, "python", "tests/score_cases.py", "--real", CASES, *runnable_cases()],
        "harness": ["python", "-m", "pytest", "tests/harness", "-q", "-rfEs", f"-n{workers}", "-p", "no:cacheprovider"],
    }
    failed = []
    for name, command in stages.items():
        print(f"\n$ {shlex.join(command)}", flush=True)
        stage_began = time.monotonic()
        if subprocess.call(command, cwd=ROOT, env=environment):
            failed.append(name)
        print(f"{name}: {time.monotonic() - stage_began:.0f} s", flush=True)
    where = "this machine's GPU" if is_real else "cudasim, because torch sees no GPU"
    print(f"\n{'FAILED ' + ', '.join(failed) if failed else 'Passed'} in {time.monotonic() - began:.0f} s on {where}")
    return 1 if failed else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["download", "run"])
    parser.add_argument("--python-version", default="3.12", help="of the GPU's machine")
    parser.add_argument("--machine", default=platform.machine(), help="its processor, such as x86_64")
    options = parser.parse_args()
    if options.action == "download":
        return download(options.python_version, options.machine)
    with tempfile.TemporaryDirectory(prefix="memwatch-gpu-") as scratch:
        return run(Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
