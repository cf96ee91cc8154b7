"""The runs at a glance, for `memwatch status` and the page's list."""

from typing import TypedDict

from memwatch.recording import layout, reader
from memwatch.recording.lock import is_held
from memwatch.recording.model import Kind, Process, Severity, Status, severity_rank
from memwatch.recording.roots import watched_links
from memwatch.settings import Settings

# A run's status is that of the first of its ranks in this order. One of a newer release comes second.
_STATUS_ORDER: tuple[Status, ...] = ("running", "oom", "killed", "failed", "terminated", "finished")


class OpenAlert(TypedDict):
    """An unresolved alert in a list of runs."""

    kind: Kind
    severity: Severity
    rank: int
    summary: str


class RunSummary(TypedDict):
    """One row of a list of runs."""

    run: str
    status: Status
    ranks: int
    steps: int
    started_at: float
    updated_at: float
    memory: str  # the fullest, which the next two are of
    peak_bytes: int | None
    limit_bytes: int | None
    alerts: list[OpenAlert]  # unresolved, worst first


def read_overview(settings: Settings, last: int) -> tuple[list[RunSummary], list[str]]:
    """The latest runs and this node's live ones, and a line for each recording that cannot be read."""
    links = watched_links(settings.dir, settings.node)
    live = {link.resolve().parent.name for link in links if is_held(link / layout.ALIVE_LOCK)}
    summaries: list[RunSummary] = []
    errors: list[str] = []
    for number, run in enumerate(reader.run_folders(settings.dir)):
        if number < last or run.name in live:
            processes, unreadable = reader.read_what_opens(run, settings.node)
            summaries += [summarise(list(processes.values()))] if processes else []
            errors += unreadable
    return summaries, errors


def newest_attempts(processes: list[Process]) -> list[Process]:
    by_rank = {process["rank"]: process for process in sorted(processes, key=lambda process: process["attempt"])}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _status_order(status: Status) -> float:
    return _STATUS_ORDER.index(status) if status in _STATUS_ORDER else 0.5


def summarise(processes: list[Process]) -> RunSummary:
    ranks = newest_attempts(processes)
    devices = [(d["name"], d["peak_bytes"], d["limit_bytes"]) for process in ranks for d in process["devices"]]
    hosts = [("host", process["host"]["peak_bytes"], process["host"]["limit_bytes"]) for process in ranks]
    measured = [(name, peak, limit) for name, peak, limit in devices if peak is not None]
    memory, peak, limit = max(measured or hosts, key=lambda figures: (figures[1] or 0) / (figures[2] or float("inf")))
    alerts = [
        OpenAlert(kind=alert["kind"], severity=alert["severity"], rank=process["rank"], summary=alert["summary"])
        for process in ranks
        for alert in process["alerts"]
        if alert["resolved_step"] is None
    ]
    return RunSummary(
        run=ranks[0]["run"],
        status=min((process["status"] for process in ranks), key=_status_order),
        ranks=len(ranks),
        steps=max(process["steps"] for process in ranks),
        started_at=min(process["started_at"] for process in ranks),
        updated_at=max(process["updated_at"] for process in ranks),
        memory=memory,
        peak_bytes=peak,
        limit_bytes=limit,
        alerts=sorted(alerts, key=lambda alert: -severity_rank(alert["severity"])),
    )
