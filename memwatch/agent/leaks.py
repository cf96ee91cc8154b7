"""Turns the leak rule's verdicts into alerts, one for each memory, and has them diagnosed."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from memwatch.agent.alerts import AlertBook
from memwatch.agent.identity import seconds_left
from memwatch.agent.memories import Memories
from memwatch.budget import Budget
from memwatch.recording.model import Alert, Finding, Severity
from memwatch.rules.bounded import FirstUse, PlanCaches, Preallocation
from memwatch.rules.leak import (
    LEAST_GROWTH,
    RESIDENT_LEAST_GROWTH,
    WORKERS_LEAST_GROWTH,
    Forecast,
    Leak,
    LeakRule,
    Level,
    SharedLimit,
    forecast,
)
from memwatch.wording import format_bytes, format_duration

if TYPE_CHECKING:
    from memwatch.diagnosis.leak import LeakDiagnosis

# Levels are comparable only within a series: after optimizer steps; after the model calls of a job with no optimizer;
# within one long evaluation; the host's resident pages, which catch what pins a fragmented heap; by the second.
Series = Literal["steps", "calls", "resident", "evaluation", "clock"]
_NOT_BY_STEPS: tuple[Series, ...] = ("evaluation", "clock")

# An evaluation that collects its outputs, or a job that loads its data, grows for a while and then stops.
_QUIET_EVALUATION_CALLS = 2000
_QUIET_CLOCK_SECONDS = 120
_SHARE_THAT_ALWAYS_MATTERS = 0.25
# With varying shapes, a healthy heap was seen to gain eight times a step's transient memory in freed pieces.
_FRAGMENTED_STEPS = 20


class Pace:
    """Seconds per position, over the later half or so of a series, which leaves out warm-up."""

    def __init__(self, position: int) -> None:
        self._older = self._newer = self._last = position, time.monotonic()

    def note(self, position: int) -> None:
        self._last = position, time.monotonic()
        if position >= 2 * self._newer[0]:
            self._older, self._newer = self._newer, self._last

    def seconds(self) -> float | None:
        positions = self._last[0] - self._older[0]
        return (self._last[1] - self._older[1]) / positions if positions > 0 else None


class Leaks:
    def __init__(
        self, memories: Memories, alerts: AlertBook, first_use: Mapping[str, FirstUse], budget: Budget | None
    ) -> None:
        """With no budget, nothing is diagnosed."""
        self.judging = True
        self.host_transient = 0  # the most that a step or its batch has taken on the host
        self.host_limit, self.preallocation, self.plans = SharedLimit(), Preallocation(), PlanCaches()
        self._first_use = first_use
        self._memories, self._alerts, self._budget = memories, alerts, budget
        self._rules: dict[tuple[str, Series], LeakRule] = {}
        self._positions: dict[tuple[str, Series], int] = {}
        self._paces: dict[Series, Pace] = {}
        self._diagnoses: dict[str, LeakDiagnosis | None] = {}  # None until the training thread starts it
        self._logged_holders: dict[str, str | None] = {}
        self._steps = 0

    def step_seconds(self) -> float | None:
        pace = self._paces.get("steps") or self._paces.get("calls")
        return pace.seconds() if pace else None

    def observe(self, levels: Mapping[tuple[str, Series], list[Level]], steps: int) -> None:
        if not self.judging:
            return
        if steps != self._steps and ("evaluation" in self._paces or "clock" in self._paces):
            self._forget(*_NOT_BY_STEPS)
        self._steps = steps
        for key, batch in levels.items():
            memory, series = key
            if batch[0][0] <= self._positions.get(key, -1):
                if series != "evaluation":
                    continue
                self._forget(series)
            rule = self._rules.get(key) or self._add_rule(memory, series, batch[0][0])
            rule.headroom = self._memories.room(memory)[0]
            judged, bounded = False, self._first_use[memory].bytes if memory in self._first_use else 0
            for position, level, size in batch:
                if position > self._positions.get(key, -1):
                    self._positions[key] = position
                    judged |= rule.observe(position, level - bounded, size)
            if memory != "workers":
                self._paces[series].note(self._positions[key])
            if judged:
                self._tell(memory)

    def restart(self) -> None:
        self._steps = 0
        self.host_limit, self.preallocation, self.plans = SharedLimit(), Preallocation(), PlanCaches()
        self._forget(*list(self._paces))

    def verdict(self, memory: str) -> tuple[Series, Leak] | None:
        for series in ("steps", "calls", "resident", "evaluation", "clock"):
            if (rule := self._rules.get((memory, series))) and rule.leak:
                return series, rule.leak
        return None

    def in_hindsight(self, memory: str) -> Leak | None:
        rule = self._rules.get((memory, "steps")) or self._rules.get((memory, "calls"))
        return rule.in_hindsight() if rule else None

    def blame(self, memory: str, leak: Leak) -> Alert:
        """The leak has ended in a failed allocation."""
        verdict = self.verdict(memory)
        alert = self._fire(memory, verdict[0] if verdict else "steps", leak, Forecast("critical", 0, 0.0))
        if memory in self._diagnoses:
            self._conclude(memory)
        return alert

    def is_diagnosing(self) -> bool:
        return bool(self._diagnoses)

    def diagnose(self) -> bool:
        """Called on the training thread, between steps. True while there is more to do."""
        for memory in list(self._diagnoses):
            diagnosis = self._start_diagnosis(memory)
            if is_firing := self._alerts.firing("leak", memory):
                self._add(memory, diagnosis.advance(self._position(memory)))
            if diagnosis.done or not is_firing:
                self._end_diagnosis(memory)
        return bool(self._diagnoses)

    def finish(self) -> None:
        for memory in list(self._diagnoses):
            self._conclude(memory)

    def close(self) -> None:
        for memory in list(self._diagnoses):
            self._end_diagnosis(memory)

    def _add_rule(self, memory: str, series: Series, position: int) -> LeakRule:
        least = {"host": self._memories.host.least_growth, "workers": WORKERS_LEAST_GROWTH}.get(memory, LEAST_GROWTH)
        self._rules[memory, series] = rule = LeakRule(RESIDENT_LEAST_GROWTH if series == "resident" else least)
        self._paces.setdefault(series, Pace(position))
        return rule

    def _forget(self, *forgotten: Series) -> None:
        for series in forgotten:
            self._paces.pop(series, None)
        for key in [key for key in self._rules if key[1] in forgotten]:
            del self._rules[key], self._positions[key]
            self._tell(key[0])

    def _tell(self, memory: str) -> None:
        verdict = self.verdict(memory)
        if verdict is None:
            self._alerts.resolve("leak", memory, self._steps)
            return
        series, leak = verdict
        headroom, limit = self._memories.room(memory)
        pace = (self._paces[series].seconds() if series in self._paces else None) or self.step_seconds()
        whole = leak
        if memory in ("host", "workers") and series not in _NOT_BY_STEPS:
            is_new = memory == "host" and not self._alerts.firing("leak", memory)
            if is_new and (self.preallocation.explains(leak, headroom) or self.plans.explain(leak, headroom)):
                return
            whole = self.host_limit.with_the_others(leak)
        outlook = forecast(whole, headroom if pace else None, limit, pace or 0.0, seconds_left(time.time()))
        position = self._positions[memory, series]
        if leak.grown_bytes < _SHARE_THAT_ALWAYS_MATTERS * (limit or 1 << 62):
            if series == "clock":
                outlook = outlook._replace(severity="info")
            elif series == "resident" and leak.grown_bytes < _FRAGMENTED_STEPS * self.host_transient:
                self._alerts.resolve("leak", memory, self._steps)
                return
        quiet_until = {"evaluation": _QUIET_EVALUATION_CALLS, "clock": _QUIET_CLOCK_SECONDS}.get(series, 0)
        if position >= quiet_until or outlook.severity != "info":
            self._fire(memory, series, leak, outlook, None if whole is leak else whole)

    def _fire(self, memory: str, series: Series, leak: Leak, outlook: Forecast, whole: Leak | None = None) -> Alert:
        if firing := self._alerts.firing("leak", memory):
            # The rule looks back only so far, so its onset would drift.
            leak = leak._replace(onset_step=min(leak.onset_step, firing["onset_step"] or leak.onset_step))
        elif self._budget and series != "clock":
            self._diagnoses.setdefault(memory, None)
        by_steps = series not in _NOT_BY_STEPS
        since, unit = {"evaluation": ("in evaluation", "call"), "clock": ("with no steps seen", "s")}.get(
            series, (f"since step {leak.onset_step:,}", "step")
        )
        summary = f"leak on {memory} {since}: +{format_bytes(leak.bytes_per_step)}/{unit}"
        if whole:
            summary += f" (+{format_bytes(whole.bytes_per_step)}/step with all that share its limit)"
        if outlook.steps_to_oom == 0:
            summary += f", which has taken {format_bytes(leak.grown_bytes)} and left no room"
        elif outlook.steps_to_oom is not None and outlook.seconds_to_oom is not None:
            summary += f", out of memory in about {format_duration(outlook.seconds_to_oom)}"
            summary += f" (step {self._steps + outlook.steps_to_oom:,})" * by_steps
        severity: Severity = outlook.severity
        return self._alerts.fire(
            "leak",
            memory,
            severity,
            self._steps,
            summary,
            bytes_per_step=leak.bytes_per_step if series != "clock" else None,
            onset_step=leak.onset_step if by_steps else self._steps,
            steps_to_oom=outlook.steps_to_oom if series != "clock" else None,
            seconds_to_oom=outlook.seconds_to_oom,
        )

    def _start_diagnosis(self, memory: str) -> "LeakDiagnosis":
        from memwatch.diagnosis.leak import LeakDiagnosis  # most jobs never need it

        assert self._budget
        rate = self._alerts.alerts["leak", memory, None]["bytes_per_step"]
        self._diagnoses[memory] = diagnosis = self._diagnoses[memory] or LeakDiagnosis(memory, rate, self._budget)
        return diagnosis

    def _position(self, memory: str) -> int:
        verdict = self.verdict(memory)
        return self._positions[memory, "evaluation"] if verdict and verdict[0] == "evaluation" else self._steps

    def _conclude(self, memory: str) -> None:
        if self._alerts.firing("leak", memory):
            self._add(memory, self._start_diagnosis(memory).conclude(self._position(memory)))
        self._end_diagnosis(memory)

    def _add(self, memory: str, finding: Finding | None) -> None:
        if finding:
            self._alerts.explain(self._alerts.alerts["leak", memory, None], finding, None)
            if finding.get("holder") and finding.get("lines"):
                self._log_answer(memory)

    def _end_diagnosis(self, memory: str) -> None:
        if diagnosis := self._diagnoses.pop(memory):
            diagnosis.close()
        self._log_answer(memory)

    def _log_answer(self, memory: str) -> None:
        alert = self._alerts.alerts["leak", memory, None]
        if alert["cause"] and self._logged_holders.get(memory, "") != alert["holder"]:
            self._logged_holders[memory] = alert["holder"]
            self._alerts.explain(alert, Finding(), f"what grows on {memory}:")
