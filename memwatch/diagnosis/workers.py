"""Looks inside DataLoader workers that are already running.

The job and its workers share a mailbox: an anonymous file with the job's request at its start, and workers' answers
as lines of JSON after that. Until there is a request, a worker only reads those few bytes before each batch.
"""

import json
import os
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import get_worker_info

from memwatch.budget import Budget
from memwatch.recording.model import Finding
from memwatch.torch_private.loader_workers import attend_workers

# The inquiry's number, whether workers may spend time on it now, and the leak's bytes per step.
_REQUEST = struct.Struct("q?d")
_POLL_STEPS = 4
_LEAST_PATIENCE = 4_000
_mailbox: int | None = None
_inquiries = 0


def install() -> Callable[[], None]:
    """Lets workers that start from now on be asked. Returns the undo."""
    global _mailbox
    # Not memfd_create, which conda's Python lacks. Workers need /dev/shm in any case.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        mailbox = _mailbox = os.dup(file.fileno())
    os.write(mailbox, _REQUEST.pack(0, False, 0))
    # Through /proc, so that spawned workers, which inherit no descriptor, reach it too.
    detach = attend_workers(partial(_open_mailbox, f"/proc/{os.getpid()}/fd/{mailbox}", os.fstat(mailbox)))

    def undo() -> None:
        global _mailbox
        detach()
        if _mailbox == mailbox:
            _mailbox = None
            os.pwrite(mailbox, _REQUEST.pack(0, False, 0), 0)
            os.close(mailbox)

    return undo


class WorkersInquiry:
    """The job's side: it posts the request, charges the workers' time to its budget, and passes their answers on."""

    def __init__(self, bytes_per_step: float | None, budget: Budget) -> None:
        global _inquiries
        _inquiries += 1
        self.done = False
        self._number, self._rate, self._budget = _inquiries, bytes_per_step or 0, budget
        self._mailbox = _mailbox
        self._read_to = os.fstat(_mailbox).st_size if _mailbox is not None else 0
        self._due = 0
        self._give_up: int | None = None
        self._heard = False
        self._source: int | None = None  # the worker whose answer stands
        self._told: Finding | None = None

    def advance(self, step: int) -> Finding | None:
        if step < self._due or self.done:
            return None
        self._due = step + _POLL_STEPS
        self._give_up = self._give_up or step + max(_LEAST_PATIENCE, step)
        if step >= self._give_up or not self._is_connected():
            return self.conclude(step)
        told = self._told
        self._read_answers()
        self._post(self._budget.allows() and not self.done)
        return None if self._told == told else self._told

    def conclude(self, step: int) -> Finding | None:
        if not self.done and self._is_connected():
            self._read_answers()
        self.close()
        if self._told or self._heard:
            return self._told or Finding(
                holder=None, cause="no Python holder found in the workers", advice=None, lines=[]
            )
        cause = (
            "no worker could be asked: they started before memwatch did, or are not torch's own, or had no more batches"
        )
        return Finding(
            holder=None, cause=cause, advice="call memwatch.start() before iterating over the loader", lines=[]
        )

    def close(self) -> None:
        self.done = True
        if self._is_connected():
            self._post(False)

    def _is_connected(self) -> bool:
        return self._mailbox is not None and self._mailbox == _mailbox and self._number == _inquiries

    def _post(self, allowed: bool) -> None:
        assert self._mailbox is not None
        os.pwrite(self._mailbox, _REQUEST.pack(0 if self.done else self._number, allowed, self._rate), 0)

    def _read_answers(self) -> None:
        assert self._mailbox is not None
        text = os.pread(self._mailbox, 1 << 16, self._read_to)
        text = text[: text.rfind(b"\n") + 1]
        self._read_to += len(text)
        for answer in map(json.loads, text.splitlines()):
            self._heard = True
            self._budget.spend(answer["seconds"])
            finding = answer["finding"]
            # Another loader's worker, which has found nothing, must not undo the answer.
            is_source = answer["pid"] == self._source
            if finding and (finding["holder"] or is_source or not self._told):
                self._told, self._source, is_source = finding, answer["pid"], True
            self.done |= answer["done"] and is_source and bool(self._told and self._told["holder"])


def _open_mailbox(path: str, identity: os.stat_result) -> Callable[[], None] | None:
    with suppress(OSError):
        # The job may have stopped memwatch since, and used the descriptor's number for a file of its own.
        if os.path.samestat(os.stat(path), identity):
            return _Attendant(os.open(path, os.O_RDWR | os.O_APPEND)).between_batches
    return None


class _Attendant:
    """The worker's side. A loader's workers are alike, so only the first of each answers."""

    def __init__(self, mailbox: int) -> None:
        self._mailbox = mailbox
        self._batches = self._number = 0
        self._inquiry: Any = None
        self._is_off = False

    def between_batches(self) -> None:
        if not self._is_off:
            try:
                self._attend()
            except Exception:  # it would otherwise end the worker, and the job with it
                self._is_off = True

    def _attend(self) -> None:
        self._batches += 1
        number, allowed, rate = _REQUEST.unpack(os.pread(self._mailbox, _REQUEST.size, 0))
        if number != self._number:
            worker = get_worker_info()
            self._is_off = worker is None or worker.id != 0
            self._number, self._inquiry = number, None
        if not allowed or self._is_off:
            return
        if self._inquiry is None:
            from memwatch.diagnosis.inside_worker import WorkerInquiry  # not before it is needed

            self._inquiry = WorkerInquiry(rate or None)
        if self._inquiry.is_due(self._batches):
            began = perf_counter()
            finding = self._inquiry.advance(self._batches)
            answer = {
                "pid": os.getpid(),
                "seconds": perf_counter() - began,
                "finding": finding,
                "done": self._inquiry.done,
            }
            os.write(self._mailbox, json.dumps(answer).encode() + b"\n")
