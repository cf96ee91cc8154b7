"""The process's alerts: one for each cause, each told once in the job's log."""

import logging
import time
from collections.abc import Callable
from typing import Any, cast

from memwatch.agent.faults import log
from memwatch.recording.model import EVENT_SECONDS, SEVERITIES, Alert, Finding, Kind, Severity, new_alert
from memwatch.views.alert_text import alert_text


class AlertBook:
    def __init__(self, on_news: Callable[[], None]) -> None:
        self.alerts: dict[tuple[Kind, str, str | None], Alert] = {}
        self._on_news = on_news
        self._logged: dict[int, Severity] = {}

    def firing(self, kind: Kind, memory: str, variant: str | None = None) -> Alert | None:
        alert = self.alerts.get((kind, memory, variant))
        return alert if alert and alert["resolved_step"] is None else None

    def fire(self, kind: Kind, memory: str, severity: Severity, step: int, summary: str, **fields: Any) -> Alert:
        """Raises the alert, or updates it. Only its first firing and a higher severity are logged."""
        now = time.time()
        key = kind, memory, fields.get("variant")
        alert = self.alerts.setdefault(key, new_alert(kind, memory, severity, step, now, summary))
        is_news = alert["severity"] != severity or alert["resolved_step"] is not None or kind == "oom"
        if alert["resolved_step"] is not None or now > (alert["expires_at"] or now):
            alert.update({"fired_at": now, "resolved_step": None, "resolved_at": None})
        if alert["expires_at"]:
            alert["expires_at"] = now + EVENT_SECONDS
        alert.update(cast(Alert, {"severity": severity, "summary": summary, **fields}))
        logged = self._logged.get(id(alert))
        if logged is None or SEVERITIES.index(severity) > SEVERITIES.index(logged):
            self._logged[id(alert)] = severity
            text = alert_text(alert) if logged is None else f"now {severity}: {summary}"
            log(text, logging.ERROR if severity == "critical" else logging.WARNING)
        if is_news or logged is None:
            self._on_news()
        return alert

    def resolve(self, kind: Kind, memory: str, step: int, variant: str | None = None) -> None:
        if alert := self.firing(kind, memory, variant):
            alert.update(
                {"resolved_step": step, "resolved_at": time.time(), "steps_to_oom": None, "seconds_to_oom": None}
            )
            self._on_news()

    def explain(self, alert: Alert, finding: Finding, headline: str | None) -> None:
        """Adds a diagnosis, and logs it under the headline if there is one."""
        alert.update(cast(Alert, finding))
        if headline:
            log(alert_text(alert, headline))
        self._on_news()
