"""Delivers each run's alerts to that run's Alertmanagers, the way Prometheus does: to all, again and again."""

import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from memwatch.recording import layout
from memwatch.recording.model import ALERT_NAMES, EVENT_SECONDS, SEVERITIES, Alert, Process, is_firing
from memwatch.service.node import Watched
from memwatch.views.alert_text import details

RESEND_SECONDS = 60
LEASE_SECONDS = 4 * RESEND_SECONDS  # if we die, Alertmanager ends a live job's alerts after this
OLDEST_SECONDS = 86400  # an alert that could not be delivered for this long is given up
LONGEST_BACK_OFF = 30
_TIMEOUT_SECONDS = 5
_DELIVERED_FILE = "delivered.json"
_NEVER_ACCEPTED = (400, 415, 422)

logger = logging.getLogger("memwatch")


class Target(NamedTuple):
    url: str
    auth_file: str | None
    ca_file: str | None


class _Letter(NamedTuple):
    watched: Watched
    alert: Alert
    receipt: str  # names this firing at this severity to this target, and whether it has resolved


class _Line:
    """The state of delivery to one target."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.failures = 0
        self.retry_at = self.resend_at = 0.0
        self.answers: list[object] = []


class Notifier:
    def __init__(self) -> None:
        self._lines: defaultdict[Target, _Line] = defaultdict(_Line)
        # By process folder. Stored there, so that a restarted service knows what was never delivered.
        self._receipts: dict[Path, set[str]] = {}

    def send(self, everyone: list[Watched]) -> None:
        """Starts whatever posts are due, each on its own thread so that a slow target delays no other."""
        self._receipts = {folder: self._receipts_in(folder) for folder, process in everyone if process["alerts"]}
        letters: defaultdict[Target, list[_Letter]] = defaultdict(list)
        for watched in everyone:
            for target, letter in _letters(watched):
                letters[target].append(letter)
        for target, batch in letters.items():
            line, now = self._lines[target], time.monotonic()
            answers: list[object] = [(letter.alert["holder"], letter.alert["cause"]) for letter in batch]
            is_news = answers != line.answers or not all(map(self._is_delivered, batch))
            if (
                now >= line.retry_at
                and (is_news or now >= line.resend_at)
                and not (line.thread and line.thread.is_alive())
            ):
                line.answers = answers
                line.thread = threading.Thread(target=self._post, args=(target, line, batch), daemon=True)
                line.thread.start()

    def wait(self) -> None:
        for line in self._lines.values():
            if line.thread:
                line.thread.join(2 * _TIMEOUT_SECONDS)

    def owes(self, watched: Watched) -> bool:
        return not all(self._is_delivered(letter) for _, letter in _letters(watched))

    def _is_delivered(self, letter: _Letter) -> bool:
        return letter.receipt in self._receipts_in(letter.watched.folder)

    def _receipts_in(self, folder: Path) -> set[str]:
        if folder not in self._receipts:
            receipts = set()
            with suppress(OSError, ValueError, TypeError):
                receipts = set(json.loads((folder / _DELIVERED_FILE).read_bytes()))
            self._receipts[folder] = receipts
        return self._receipts.get(folder, set())

    def _post(self, target: Target, line: _Line, batch: list[_Letter]) -> None:
        now = time.time()
        bodies = [body for letter in batch for body in _bodies(letter, self._was_announced(letter), now)]
        # Attempts of one rank share their labels, and Alertmanager believes the last it reads.
        unique = {tuple(body["labels"].items()): body for body in sorted(bodies, key=lambda body: body["endsAt"])}
        if trouble := unique and _post(target, list(unique.values())):
            if not line.failures:
                logger.warning("alerts are waiting for %s: %s", target.url, trouble)
            line.failures += 1
            line.retry_at, line.resend_at = time.monotonic() + min(LONGEST_BACK_OFF, 2**line.failures / 4), 0.0
            line.failures = min(line.failures, 10)
            return
        line.failures, line.resend_at = 0, time.monotonic() + RESEND_SECONDS
        for letter in batch:
            if not self._is_delivered(letter):
                receipts = self._receipts_in(letter.watched.folder)
                receipts.add(letter.receipt)
                with suppress(OSError):
                    layout.write_json(letter.watched.folder / _DELIVERED_FILE, sorted(receipts))

    def _was_announced(self, letter: _Letter) -> bool | None:
        """Whether the target has had this alert as firing. None if it was sent late and must be left to expire."""
        if letter.receipt.removesuffix(" resolved") in self._receipts_in(letter.watched.folder):
            return True
        return None if self._is_delivered(letter) else False


def _letters(watched: Watched) -> Iterable[tuple[Target, _Letter]]:
    process, delivery = watched.process, watched.process["delivery"]
    for alert in process["alerts"] if time.time() - process["updated_at"] < OLDEST_SECONDS else ():
        for url in delivery["urls"]:
            receipt = (
                f"{url} {alert['kind']} {alert['memory']} {alert['variant']} {alert['severity']} {alert['fired_at']}"
            )
            receipt += " resolved" * (alert["resolved_step"] is not None)
            yield Target(url, delivery["auth_file"], delivery["ca_file"]), _Letter(watched, alert, receipt)


def _bodies(letter: _Letter, was_announced: bool | None, now: float) -> list[dict[str, Any]]:
    process, alert = letter.watched.process, letter.alert
    firing = is_firing(alert, process, now)
    note = "" if process["status"] == "running" else f"The job has ended ({process['status']}); this alert will expire."
    if firing and process["status"] == "running" and not alert["expires_at"]:
        ends = now + LEASE_SECONDS
    elif was_announced is False:
        # Alertmanager notifies nobody of an alert that is over when it arrives.
        ends = now + EVENT_SECONDS
        note = note if firing else f"Delivered late: this fired at {_timestamp(alert['fired_at'])} and is over. {note}"
    elif firing:
        ends = alert["expires_at"] or process["updated_at"] + EVENT_SECONDS
    elif was_announced and now - (alert["resolved_at"] or 0) < LEASE_SECONDS:
        ends = min(now, alert["resolved_at"] or now)
    else:
        return []
    # Severity is a label, so its change is a new alert to Alertmanager, and the old one must be ended.
    superseded = [severity for severity in SEVERITIES if severity != alert["severity"] and not was_announced]
    return [
        *(_body(process, alert, severity, min(now, ends), note) for severity in superseded),
        _body(process, alert, alert["severity"], ends, note),
    ]


def _body(process: Process, alert: Alert, severity: str, ends: float, note: str) -> dict[str, Any]:
    labels = {
        "alertname": ALERT_NAMES[alert["kind"]],
        "severity": severity,
        "kind": alert["kind"],
        "memory": alert["memory"],
        "run": process["run"],
        "node": process["node"],
        "rank": str(process["rank"]),
    }
    description = "\n".join([*(f"{heading}: {text}" for heading, text in details(alert)), note]).strip()
    return {
        "labels": labels | ({"variant": alert["variant"]} if alert["variant"] else {}),
        "annotations": {
            "summary": alert["summary"],
            "description": description,
            "runbook": f"docs/alerts.md#{ALERT_NAMES[alert['kind']].lower()}",
        },
        "startsAt": _timestamp(min(alert["fired_at"], ends, time.time())),
        "endsAt": _timestamp(ends),
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(max(0, min(seconds, 1 << 33)), timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _post(target: Target, bodies: list[dict[str, Any]]) -> str | None:
    """Returns why it must be tried again, if it must."""
    import ssl

    import httpx  # 10 MiB that a service without an Alertmanager never needs

    try:
        credentials = target.auth_file and Path(target.auth_file).read_text("utf-8-sig").strip("\r\n").partition(":")
        response = httpx.post(
            f"{target.url}/api/v2/alerts",
            json=bodies,
            auth=(credentials[0], credentials[2]) if credentials else None,
            verify=ssl.create_default_context(cafile=target.ca_file) if target.url.startswith("https") else False,
            timeout=_TIMEOUT_SECONDS,
        )
    except UnicodeError:
        return f"{target.auth_file} is not UTF-8 text"
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        return str(error) or type(error).__name__
    # A TLS port answers plain HTTP with 400 too, and only Alertmanager's own refusals are JSON.
    if response.status_code in _NEVER_ACCEPTED and "json" in response.headers.get("content-type", ""):
        logger.warning("%s refused alerts: %s", target.url, response.text[:200])
        return None
    return None if response.is_success else f"HTTP {response.status_code}"
