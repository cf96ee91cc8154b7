"""The public JSON report."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from memwatch.errors import MemwatchError
from memwatch.recording import layout, reader
from memwatch.recording.model import Process
from memwatch.settings import Settings

REPORT_FORMAT = 1
_INTERNAL = ("format", "id", "run", "launch", "delivery", "ring_file", "kill_counter")


def run_report(run: str | None, processes: Iterable[Process]) -> dict[str, Any]:
    public = [{key: value for key, value in process.items() if key not in _INTERNAL} for process in processes]
    return {"format": REPORT_FORMAT, "run": run, "processes": public}


def own_report(own: Process, settings: Settings) -> dict[str, Any]:
    """From inside a job: its own figures are the freshest, and no other recording may fail it."""
    processes = [json.loads(json.dumps(own))]
    for folder in reader.process_folders(layout.run_folder(settings.dir, own["run"])):
        with suppress(MemwatchError):
            if (process := reader.read_process(folder, settings.node))["id"] != own["id"]:
                processes.append(process)
    return run_report(own["run"], sorted(processes, key=reader.report_order))
