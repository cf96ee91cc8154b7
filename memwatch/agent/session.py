"""The one agent of this process, behind the public functions."""

import os
from types import TracebackType
from typing import TYPE_CHECKING, Any

from memwatch.agent.faults import Faults
from memwatch.settings import Settings, load_settings

if TYPE_CHECKING:
    from memwatch.agent.agent import Agent

_running: "Agent | None" = None
_latest: "Agent | None" = None  # what `report` tells of, also after `stop`


class Session:
    """What `start` returns: leaving its `with` block stops memwatch."""

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        stop(error)


def start(arguments: dict[str, object], asked_by_job: bool = True) -> Session:
    global _running, _latest
    settings = load_settings(**arguments)
    # `memwatch run` may have started it already; the job's own arguments count while nothing is recorded yet.
    if _running and arguments and not _running.watch and settings != _running.settings:
        stop()
    if _running is None and not settings.disable:
        _running = _latest = Faults().attempt("memwatch", _new_agent, settings)
    if _running and asked_by_job:
        _running.watch_by_the_clock()
    return Session()


def stop(error: BaseException | None = None) -> None:
    global _running
    agent, _running = _running, None
    if agent:
        agent.stop(error)


def step(batch: object) -> None:
    if _running:
        _running.mark_step(batch)


def report() -> dict[str, Any]:
    from memwatch.views.report import own_report, run_report

    watch = _latest and _latest.begin_watch()
    return own_report(watch.describe_as_recorded(), _latest.settings) if _latest and watch else run_report(None, [])


def _new_agent(settings: Settings) -> "Agent":
    from memwatch.agent.agent import Agent  # `import memwatch` does not import torch

    return Agent(settings)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _latest.after_fork() if _latest else None)
