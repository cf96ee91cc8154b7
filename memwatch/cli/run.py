"""`memwatch run`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from memwatch.errors import MemwatchError
from memwatch.recording.layout import write_output
from memwatch.recording.model import KINDS
from memwatch.settings import load_settings

GATE_FAILED = 3


def run(
    command: Annotated[list[str], typer.Argument(help="The job, as you would type it without memwatch.")],
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the JSON report here at the end.")] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(
            metavar="KINDS", help=f"Exit {GATE_FAILED} if an alert of these kinds is unresolved: leak,spike or any."
        ),
    ] = None,
) -> None:
    """Run a job unchanged, and watch each process in it that calls a model."""
    from memwatch.cli.job import Job
    from memwatch.views.report import json_text, run_report

    settings, kinds = load_settings(), _parse_kinds(fail_on)
    if report and (report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK)):
        raise MemwatchError(f"--report: cannot write {report}")
    job = Job(command, settings)
    status = job.wait()
    processes = job.wrap_up(status)
    if report:
        content = json_text(run_report(processes[0]["run"] if processes else settings.run, processes))
        try:
            write_output(report, content)
        except OSError as error:
            _say(f"cannot write {report}: {error.strerror}")
    alerts = [alert for process in processes for alert in process["alerts"]]
    failing = [alert for alert in alerts if alert["kind"] in kinds and alert["resolved_step"] is None]
    if not processes and not settings.disable:
        _say("nothing was recorded: no process of this job called a model")
    for alert in failing:
        _say(f"--fail-on {alert['kind']}: {alert['summary']}")
    if status < 0:  # die as the job did, so that a shell or scheduler sees the same
        _die_of(-status)
    unchecked = kinds and not processes and not settings.disable
    raise typer.Exit(status or (GATE_FAILED if failing or unchecked else 0))


def _parse_kinds(text: str | None) -> set[str]:
    kinds = set((text or "").lower().replace("-", "_").replace(",", " ").split())
    if unknown := kinds - {*KINDS, "any"}:
        raise MemwatchError(f"--fail-on: unknown kind {min(unknown)!r}; the kinds are {', '.join(KINDS)} and any")
    return set(KINDS) if "any" in kinds else kinds


def _say(message: str) -> None:
    print(f"memwatch: {message}", file=sys.stderr, flush=True)


def _die_of(number: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
