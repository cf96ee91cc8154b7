"""Delivers each run's alerts to that run's Alertmanagers, the way Prometheus does: to all, again and again."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from memwatch.recording import layout
from memwatch.recording.model import EVENT_SECONDS, Alert, Process, Severity, is_firing
from memwatch.service.alertmanager import TIMEOUT_SECONDS, Message, Target, post
from memwatch.service.node import Watched

RESEND_SECONDS = 60
LEASE_SECONDS = 4 * RESEND_SECONDS  # if we die, Alertmanager ends a live job's alerts after this
# Alertmanager notifies nobody of an alert that is over within its group_wait, 30 s by default.
LATE_SECONDS = 60
OLDEST_SECONDS = 86400  # an alert that could not be delivered for this long after its job is given up
LONGEST_BACK_OFF = 8
_RECEIPTS_FILE = "delivered.json"

logger = logging.getLogger("memwatch")


class _Receipt(NamedTuple):
    """What a target was last told of an alert."""

    fired_at: float
    severity: Severity
    resolved: bool
    job_ended: bool  # with the alert unresolved
    held_until: float | None  # set if it was over before the target first heard of it


class _Letter(NamedTuple):
    watched: Watched
    alert: Alert
    key: str
    told: _Receipt | None
    receipt: _Receipt


class _Line:
    """The state of delivery to one target."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.back_off = self.retry_at = self.resend_at = 0.0
        self.answers: list[object] = []

    def is_busy(self) -> bool:
        return bool(self.thread and self.thread.is_alive())


class Notifier:
    def __init__(self) -> None:
        self._lines: dict[Target, _Line] = {}
        # By process folder. Stored there, so that a restarted service knows what was never delivered.
        self._receipts: dict[Path, dict[str, _Receipt]] = {}
        self._lock = threading.Lock()

    def send(self, everyone: list[Watched]) -> None:
        """Starts whatever posts are due, each on its own thread so that a slow target delays no other."""
        # Before the receipts are read, which a post that is just ending changes.
        busy = {target for target, line in self._lines.items() if line.is_busy()}
        batches: defaultdict[Target, list[_Letter]] = defaultdict(list)
        with self._lock:
            self._receipts = {folder: self._receipts_in(folder) for folder, process in everyone if process["alerts"]}
            for watched in everyone:
                for target, letter in self._letters(watched):
                    batches[target].append(letter)
        self._lines = {target: self._lines.get(target) or _Line() for target in batches.keys() | busy}
        for target in batches.keys() - busy:
            line, batch, now = self._lines[target], batches[target], time.monotonic()
            answers: list[object] = [(each.alert["holder"], each.alert["cause"], each.alert["lines"]) for each in batch]
            is_news = answers != line.answers or any(letter.told != letter.receipt for letter in batch)
            if now >= line.retry_at and (is_news or now >= line.resend_at):
                line.answers = answers
                line.thread = threading.Thread(target=self._deliver, args=(target, line, batch), daemon=True)
                line.thread.start()

    def wait(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for line in self._lines.values():
            if line.thread:
                line.thread.join(deadline - time.monotonic())

    def owes(self, watched: Watched) -> bool:
        with self._lock:
            return any(letter.told != letter.receipt for _, letter in self._letters(watched))

    def _letters(self, watched: Watched) -> Iterator[tuple[Target, _Letter]]:
        process, delivery, now = watched.process, watched.process["delivery"], time.time()
        if process["status"] != "running" and now - process["updated_at"] > OLDEST_SECONDS:
            return
        for alert in process["alerts"]:
            for url in delivery["urls"]:
                key = f"{url} {alert['kind']} {alert['memory']} {alert['variant']}"
                told = self._receipts_in(watched.folder).get(key)
                letter = _Letter(watched, alert, key, told, _receipt(alert, process, told, now))
                yield Target(url, delivery["auth_file"], delivery["ca_file"]), letter

    def _receipts_in(self, folder: Path) -> dict[str, _Receipt]:
        if folder not in self._receipts:
            self._receipts[folder] = {}
            with suppress(OSError, ValueError, msgspec.DecodeError):
                content = (folder / _RECEIPTS_FILE).read_bytes()
                self._receipts[folder] = msgspec.json.decode(content, type=dict[str, _Receipt])
        return self._receipts[folder]

    def _deliver(self, target: Target, line: _Line, batch: list[_Letter]) -> None:
        now = time.time()
        messages = [message for letter in batch for message in _messages(letter, now)]
        # Attempts of one rank share their labels, and Alertmanager believes the last that it reads.
        messages.sort(key=lambda message: (message.ends_at > now, message.process["attempt"]))
        if trouble := messages and post(target, messages):
            if not line.back_off:
                logger.warning("alerts are waiting for %s: %s", target.url, trouble)
            line.back_off = min(LONGEST_BACK_OFF, 2 * line.back_off or 0.5)
            line.retry_at, line.resend_at = time.monotonic() + line.back_off, 0.0
            return
        line.back_off, line.resend_at = 0.0, time.monotonic() + RESEND_SECONDS
        with self._lock:
            for letter in batch:
                if letter.told != letter.receipt:
                    receipts = self._receipts_in(letter.watched.folder)
                    receipts[letter.key] = letter.receipt
                    with suppress(OSError):
                        layout.write_json(letter.watched.folder / _RECEIPTS_FILE, receipts)


def _receipt(alert: Alert, process: Process, told: _Receipt | None, now: float) -> _Receipt:
    resolved = alert["resolved_step"] is not None
    if told and told[:2] == (alert["fired_at"], alert["severity"]):
        held_until = told.held_until
    elif is_firing(alert, process, now + LATE_SECONDS):
        held_until = None
    else:
        held_until = now + (LATE_SECONDS if resolved else EVENT_SECONDS)
    job_ended = not resolved and process["status"] != "running"
    return _Receipt(alert["fired_at"], alert["severity"], resolved, job_ended, held_until)


def _messages(letter: _Letter, now: float) -> Iterator[Message]:
    process, alert, told, receipt = letter.watched.process, letter.alert, letter.told, letter.receipt
    if receipt.held_until:
        ends_at = receipt.held_until
    elif receipt.resolved:
        ends_at = min(now, alert["resolved_at"] or now)
    else:
        ends_at = alert["expires_at"] or (
            process["updated_at"] + EVENT_SECONDS if receipt.job_ended else now + LEASE_SECONDS
        )
    # Severity is a label, so its change is a new alert to Alertmanager, and the old one must be ended.
    if told and told.severity != receipt.severity:
        yield Message(process, alert, told.severity, now, f"Superseded: this alert is now {receipt.severity}.")
    notes = ["Delivered late: this happened earlier."] * bool(receipt.held_until)
    if receipt.resolved:
        notes.append(f"It ended at step {alert['resolved_step']:,}.")
    elif receipt.job_ended:
        notes.append(f"The job has ended ({process['status']}), so this alert will expire though nothing was mended.")
    if ends_at > now or told != receipt:
        yield Message(process, alert, receipt.severity, ends_at, " ".join(notes))
