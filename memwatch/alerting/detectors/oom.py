"""Failed allocations: whether the job got past each, and why it failed."""

from dataclasses import dataclass
from math import prod

from memwatch.alerting.alert_book import Condition, Details, Key
from memwatch.alerting.detectors import advice
from memwatch.alerting.detectors.leak import LeakDetector, OpenLeak
from memwatch.alerting.detectors.spike import SpikeDetector
from memwatch.alerting.events import AllocationFailed, AllocationSettled, Event, FailureSurvived, JobEnded
from memwatch.alerting.job_state import JobState
from memwatch.memory import HOST, Memory
from memwatch.recording.ending import describe_failure
from memwatch.recording.model import PostMortem
from memwatch.rules.breakdown import device_breakdown, host_breakdown
from memwatch.rules.leak import Leak
from memwatch.rules.oom_cause import Failure, find_cause, sudden_leak
from memwatch.rules.pressure import RETRY_WINDOW_STEPS
from memwatch.wording import GIB, MIB, format_bytes, format_inputs

# A step that has neither gone on nor ended by then is slow, or hangs, or is about to be killed.
PATIENCE_SECONDS = 3
# Without the driver's figure, this much of what is not torch's is taken to be our own context.
_LARGEST_CONTEXT = 2 * GIB
_LEAST_LEAK_WITHOUT_A_LIMIT = 64 * MIB
_WORKSPACE_BYTES_PER_ELEMENT = 256  # a convolution that asks for more than this wants a workspace, not its output


@dataclass
class _Oom:
    """One failed allocation, analysed."""

    facts: AllocationFailed
    number: int
    time: float
    post_mortem: PostMortem
    details: Details
    leak: Leak | None  # to blame
    blamed: OpenLeak | None = None
    times: int = 0  # errors that the job has had, this one included. 0 until it is known to be one.


class OomDetector:
    """Gives `oom`, and for one that a shape or fragmentation caused, that kind's alert too."""

    name = "explaining failed allocations"

    def __init__(self, state: JobState, leaks: LeakDetector, spikes: SpikeDetector) -> None:
        self._state, self._leaks, self._spikes = state, leaks, spikes
        self._unsettled: _Oom | None = None
        self._errors: dict[Memory, _Oom] = {}  # the latest of each
        self._fallbacks: dict[Memory, _Oom] = {}
        self._causes: dict[Key, _Oom] = {}
        self._failures = self._times = 0

    def observe(self, event: Event) -> None:
        match event:
            case AllocationFailed():
                self._failures += 1
                self._unsettled = self._analyse(event)
            case AllocationSettled(recovered) if self._unsettled:
                oom, self._unsettled = self._unsettled, None
                if not recovered:
                    self._note_error(oom)
                elif not oom.facts.is_search:  # which probes the limit on purpose
                    self._fallbacks[oom.facts.memory] = oom
            case FailureSurvived():
                self._decide(fatal=False)
            case JobEnded(status, snapshot_file):
                self._decide(status == "failed", snapshot_file)

    def conditions(self) -> list[Condition]:
        found = {memory: _fallback(oom) for memory, oom in self._fallbacks.items()}
        oom = self._unsettled
        if oom and not oom.facts.is_search and self._state.clock.monotonic() - oom.time > PATIENCE_SECONDS:
            found[oom.facts.memory] = _undecided(oom)
        found |= {memory: _error(oom) for memory, oom in self._errors.items()}
        causes = [
            _cause(key, oom)
            for key, oom in self._causes.items()
            if key.kind == "spike" or self._state.steps < oom.facts.step + RETRY_WINDOW_STEPS
        ]
        return [*causes, *found.values()]

    def _note_error(self, oom: _Oom) -> None:
        self._times += 1
        facts, cause = oom.facts, oom.post_mortem["cause"]
        self._errors[facts.memory], oom.times = oom, self._times
        if oom.leak:
            allocated = facts.reading.allocated if facts.reading and facts.was_observed else None
            oom.blamed = self._leaks.blame(facts.memory, oom.leak, allocated)
        elif cause == "fragmentation":
            self._causes[Key("fragmentation", facts.memory)] = oom
        elif cause == "shape" and facts.shape and self._spikes.cost_of(facts.shape) not in self._spikes.rule.spikes:
            self._causes[Key("spike", facts.memory, "oom")] = oom

    def _decide(self, fatal: bool, snapshot_file: str | None = None) -> None:
        for oom in self._errors.values():
            if oom.post_mortem["fatal"] is None:
                file = snapshot_file or oom.post_mortem["snapshot_file"]
                oom.post_mortem = oom.post_mortem | {"fatal": fatal, "snapshot_file": file}

    def _analyse(self, facts: AllocationFailed) -> _Oom:
        state, reading, convolution = self._state, facts.reading, facts.convolution
        limit, start, free, others = None, 0, None, 0
        breakdown = host_breakdown(facts.parts or {}, state.host.rss)
        if reading:
            device = state.devices[facts.memory]
            limit, start, outside = device.limit, reading.start, device.outside_torch.ours
            if facts.free is not None:
                limit = min(device.ceiling, reading.reserved + facts.free)
                ours = _LARGEST_CONTEXT if outside is None else outside
                others = max(0, device.total - facts.free - reading.reserved - ours)
            level = reading.allocated - (facts.parts or {}).get("activations", 0)
            free = limit - reading.reserved
            breakdown = device_breakdown(facts.parts or {}, level, reading.reserved, outside)
        elif facts.memory is HOST and facts.is_limit_known and (usage := state.host.usage):
            limit, start, free = usage.limit, usage.used, usage.limit - usage.used
        leak = self._find_leak(facts, limit)
        failure = Failure(
            limit=limit,
            requested=facts.requested,
            allocated=reading.allocated if reading and facts.was_observed else None,
            start=start,
            others=others,
            leaked=leak.grown_bytes if leak else 0,
            shape=self._spikes.cost_of(facts.shape) if facts.shape else None,
            workspace=bool(
                convolution and (facts.requested or 0) > _WORKSPACE_BYTES_PER_ELEMENT * prod(convolution["input"])
            ),
        )
        post_mortem = PostMortem(
            fatal=None,
            cause=find_cause(failure, self._spikes.rule.shapes.values()),
            step=facts.step,
            phase=facts.phase,
            requested_bytes=facts.requested,
            free_bytes=free,
            breakdown=breakdown,
            holders=list(facts.holders),
            last_steps=list(facts.recent_steps[-10:]),
            snapshot_file=facts.snapshot_file,
        )
        inputs = failure.shape.as_lists() if failure.shape else None
        details = self._explain(post_mortem, facts, failure)
        details |= Details(inputs=inputs, lines=list(facts.lines), convolution=convolution)
        blamed = leak if post_mortem["cause"] == "leak" else None
        return _Oom(facts, self._failures, state.clock.monotonic(), post_mortem, details, blamed)

    def _find_leak(self, facts: AllocationFailed, limit: int | None) -> Leak | None:
        if facts.memory not in self._state.memories:
            return None
        if leak := self._leaks.growth(facts.memory):
            return leak
        if facts.memory is next(iter(self._state.batch), HOST):  # the one whose levels the recent steps hold
            leak = sudden_leak(facts.recent_steps)
        leak = leak or self._leaks.in_hindsight(facts.memory)
        return leak if limit or (leak and leak.grown_bytes > _LEAST_LEAK_WITHOUT_A_LIMIT) else None

    def _explain(self, post_mortem: PostMortem, facts: AllocationFailed, failure: Failure) -> Details:
        match post_mortem["cause"]:
            case "leak":
                cause = f"a leak had taken {format_bytes(failure.leaked)}"
                return Details(cause=cause, advice="stop keeping tensors from each step")
            case "other_process":
                cause = f"other processes hold {format_bytes(failure.others)} of this GPU"
                return Details(cause=cause, advice="stop them, or use another GPU")
            case "fragmentation" if facts.reading:
                cached = format_bytes(facts.reading.reserved - facts.reading.allocated)
                cause = f"{cached} was cached and unused, but in no piece that was large enough"
                return Details(cause=cause, advice=advice.FRAGMENTATION)
            case "shape" if failure.shape:
                cause = f"input {format_inputs(failure.shape.inputs)} needs more than any that completed"
                if fitted := self._spikes.rule.cheap_neighbour(failure.shape, float("inf")):
                    cause += f"; {format_inputs(fitted.inputs)} needs {format_bytes(fitted.cost or 0)}"
                return Details(cause=cause, advice=advice.LARGE_INPUT)
            case "too_big":
                return Details(cause="the step is too big: none has fitted yet", advice=advice.SMALLER_STEP)
        return Details(cause="not known", advice="compare the largest holders with what the job should keep")


def _error(oom: _Oom) -> Condition:
    memory, fatal = oom.facts.memory, oom.post_mortem["fatal"]
    summary = describe_failure(memory.name, oom.post_mortem, oom.details["inputs"])
    if fatal is False and oom.times > 1:
        summary += f" ({oom.times} times so far)"
    details = oom.details | Details(post_mortem=oom.post_mortem)
    if oom.blamed:
        finding = oom.blamed.finding
        details["holder"], details["advice"] = finding.get("holder"), finding.get("advice") or details["advice"]
        details["lines"] = finding.get("lines") or details["lines"]
    return Condition(Key("oom", memory), "critical" if fatal else "warning", summary, details, summary, oom.number)


def _undecided(oom: _Oom) -> Condition:
    """With the post-mortem, in case a kill comes next."""
    summary = f"{_failed_request(oom.facts)}; it is not yet known whether the step gets round it"
    details = Details(inputs=oom.details["inputs"], lines=oom.details["lines"], post_mortem=oom.post_mortem)
    return Condition(Key("oom", oom.facts.memory), "info", summary, details, occurrence=oom.number)


def _fallback(oom: _Oom) -> Condition:
    convolution = oom.facts.convolution
    cause = "cuDNN fell back to an engine with a smaller workspace" if convolution else None
    details = Details(cause=cause, inputs=oom.details["inputs"], lines=oom.details["lines"], convolution=convolution)
    summary = f"{_failed_request(oom.facts)}, and the step went on"
    return Condition(Key("oom", oom.facts.memory), "info", summary, details, occurrence=oom.number)


def _cause(key: Key, oom: _Oom) -> Condition:
    if key.kind == "spike":
        summary = f"input {format_inputs(oom.details['inputs'] or [])} does not fit on {key.memory}"
        return Condition(key, "warning", summary, oom.details)
    summary = f"fragmentation on {key.memory}: {oom.details['cause']}"
    return Condition(key, "warning", summary, Details(advice=advice.FRAGMENTATION))


def _failed_request(facts: AllocationFailed) -> str:
    wanted = format_bytes(facts.requested) if facts.requested else "memory"
    return f"a request for {wanted} failed on {facts.memory} in step {facts.step:,}"
