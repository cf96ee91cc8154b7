"""Starts the node's service from a job, if none is running."""

import os
import subprocess
import sys
from pathlib import Path

from memwatch.recording import layout
from memwatch.service.address import format_address, service_runs
from memwatch.settings import Settings

# `memwatch run` names its own Python here: the job's may lack the service's libraries.
PYTHON_VARIABLE = "_MEMWATCH_PYTHON"
# The first process leaves at once, so that the service is no child of the job, for `wait` or a process tree to find.
_DETACH = "import os; os.fork() and os._exit(0); from memwatch.service.serve import serve_for_jobs; serve_for_jobs()"
_LARGEST_LOG = 1 << 20


def ensure_service(settings: Settings) -> None:
    """Jobs that race to do this each start one, and all but the one that gets the lock leave."""
    if service_runs(settings):
        return
    folder = layout.node_folder(settings.dir, settings.node)
    layout.make_private_folder(folder)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MEMWATCH_")}
    environment |= {"MEMWATCH_DIR": str(settings.dir), "MEMWATCH_NODE": settings.node, "MEMWATCH_CONFIG": os.devnull}
    if settings.listen:
        environment["MEMWATCH_LISTEN"] = format_address(*settings.listen)
    with open(os.open(folder / "service.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        if log.tell() > _LARGEST_LOG:
            log.truncate(0)
        subprocess.run(
            [os.environ.get(PYTHON_VARIABLE, sys.executable), "-c", _DETACH],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=Path(__file__).parents[2],  # where this very package lies, and no folder of the job's
            env=environment,
            start_new_session=True,
            timeout=60,
            check=True,
        )
