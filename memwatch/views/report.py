"""The public JSON report, which a notebook draws."""

import json
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from memwatch.recording import layout, reader
from memwatch.recording.model import Process
from memwatch.settings import Settings

REPORT_FORMAT = 1
_INTERNAL = ("format", "id", "run", "launch", "delivery", "ring_file", "kill_counter")


def run_report(run: str | None, processes: Iterable[Process]) -> dict[str, Any]:
    public = [{key: value for key, value in process.items() if key not in _INTERNAL} for process in processes]
    return {"format": REPORT_FORMAT, "run": run, "processes": public}


def json_text(report: object) -> str:
    """The standard library indents in Python, which takes seconds for hundreds of ranks."""
    return msgspec.json.format(json.dumps(report), indent=1) + "\n"


class Report(dict[str, Any]):
    """Built as any dict is, since code that maps over nested containers calls `type(report)(items)`."""

    drawn_from: tuple[dict[Path, Process], Path] | None = None  # the run's processes, and the folder of this one

    def _repr_html_(self) -> str | None:
        from memwatch.views.page import notebook_frame

        return notebook_frame(*self.drawn_from) if self.drawn_from else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint that holds a report must load without memwatch, and `torch.load` admits no other dict class."""
        return OrderedDict, (), None, None, iter(self.items())


def own_report(own: Process, settings: Settings) -> dict[str, Any]:
    """From inside a job: its own figures are the freshest, and no other recording may fail it."""
    run = layout.run_folder(settings.dir, own["run"])
    processes, _ = reader.read_what_opens(run, settings.node)
    # Before its first write it has no folder, and the one for its rank may be an earlier attempt's.
    folder = next((folder for folder, process in processes.items() if process["id"] == own["id"]), run / own["id"])
    processes = reader.in_order(processes | {folder: json.loads(json.dumps(own))})
    report = Report(run_report(own["run"], processes.values()))
    report.drawn_from = processes, folder
    return report
