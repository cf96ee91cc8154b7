"""What a process's end says about memory. Used by the job as it exits, and by readers after it has vanished."""

from memwatch.memory import HOST, WORKERS
from memwatch.recording.model import EVENT_SECONDS, Alert, PostMortem, Process, Severity, Status, new_alert
from memwatch.wording import format_bytes, format_inputs


def end(process: Process, status: Status) -> None:
    """Sets the final status. A failed allocation with no completed step after it is what ended a failing job."""
    process["status"] = status
    for alert in process["alerts"]:
        post_mortem = alert["post_mortem"]
        if post_mortem and post_mortem["fatal"] is None:
            post_mortem["fatal"] = status in ("failed", "killed", "oom")
            alert["summary"] = describe_failure(alert["memory"], post_mortem, alert["inputs"])
            if post_mortem["fatal"]:
                alert["severity"] = alert["worst_severity"] = "critical"
        if post_mortem and post_mortem["fatal"]:
            process["status"] = "oom"
    if status == "finished":
        process["in_flight"] = None


def end_vanished(process: Process, stop_requested: bool, oom_killed: bool) -> None:
    if process["recent_steps"]:
        process["updated_at"] = max(process["updated_at"], process["recent_steps"][-1]["time"])
    end(process, "terminated" if stop_requested and not oom_killed else "killed")
    if process["status"] != "killed":
        return
    trouble = [alert for alert in process["alerts"] if _shows_trouble(alert, process["updated_at"])]
    flight = process["in_flight"]
    place = f"after step {process['steps']:,}" if process["steps"] else "before its first step had ended"
    if flight:
        place = _describe_moment(flight["step"], flight["phase"], flight["inputs"])
    how = "was killed by the kernel for lack of memory" if oom_killed else "vanished without exiting"
    # Schedulers end healthy jobs too, so an alert that was worth no notification does not make this one page.
    serious = [alert for alert in trouble if alert["severity"] != "info"]
    severity: Severity = "critical" if oom_killed or serious else "info"
    killed = new_alert("killed", HOST.name, severity, process["steps"], process["updated_at"], f"the job {how} {place}")
    killed["inputs"] = flight["inputs"] if flight else None
    if trouble:
        killed["cause"] = f"not known; this was firing: {(serious or trouble)[0]['summary']}"
    else:
        killed["cause"] = "not known; there was no sign of memory trouble"
    killed["advice"] = "look in the scheduler's log and the kernel's (dmesg) for a signal or a crash"
    if oom_killed:
        _explain_oom_kill(process, killed, [alert for alert in trouble if alert["memory"] in (HOST.name, WORKERS.name)])
    process["alerts"] = [*process["alerts"], killed]


def describe_failure(memory: str, post_mortem: PostMortem, inputs: list[list[int]] | None) -> str:
    text = f"out of memory on {memory} {_describe_moment(post_mortem['step'], post_mortem['phase'], inputs)}"
    if post_mortem["requested_bytes"] is not None:
        text += f": {format_bytes(post_mortem['requested_bytes'])} requested"
        if post_mortem["free_bytes"] is not None:
            text += f", {format_bytes(post_mortem['free_bytes'])} free"
    return text + {True: "; the job died of it", False: "; the job survived", None: ""}[post_mortem["fatal"]]


def _describe_moment(step: int, phase: str | None, inputs: list[list[int]] | None) -> str:
    if phase == "setup":
        return "during set-up, before the first step"
    if phase == "between_steps":
        return f"between steps, before step {step:,}"
    during = ", ".join(filter(None, [phase, f"input {format_inputs(inputs)}" if inputs else None]))
    return f"in step {step:,}" + (f" ({during})" if during else "")


def _shows_trouble(alert: Alert, then: float) -> bool:
    recent = alert["expires_at"] is None or then < alert["expires_at"] - EVENT_SECONDS / 2
    return alert["resolved_step"] is None and recent


def _explain_oom_kill(process: Process, killed: Alert, host_trouble: list[Alert]) -> None:
    process["status"] = "oom"
    host, flight = process["host"], process["in_flight"]
    limit = f" of {format_bytes(host['limit_bytes'])}" if host["limit_bytes"] else ""
    culprit = next((alert for alert in host_trouble if alert["kind"] == "leak"), None)
    killed["cause"] = culprit["summary"] if culprit else f"the host's memory limit{limit} was reached"
    killed["advice"] = (culprit and culprit["advice"]) or "ask for more memory, or use fewer workers or a smaller batch"
    if culprit:
        killed["holder"], killed["lines"] = culprit["holder"], culprit["lines"]
    used, most = host["used_bytes"], host["limit_bytes"]
    killed["post_mortem"] = PostMortem(
        fatal=True,
        cause="leak" if culprit else "unknown",
        step=flight["step"] if flight else process["steps"] + 1,
        phase=flight["phase"] if flight else "between_steps" if process["steps"] else "setup",
        requested_bytes=None,
        free_bytes=most - used if most and used else None,
        breakdown=host["breakdown"],
        holders=[],
        last_steps=list(process["recent_steps"][-10:]),
        snapshot_file=None,
    )
