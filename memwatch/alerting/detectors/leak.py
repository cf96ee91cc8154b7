"""Memory that keeps growing from one round of a loop to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import attrgetter

from memwatch.alerting.alert_book import Condition, Details, Key
from memwatch.alerting.events import (
    Event,
    Interval,
    Intervals,
    JobEnded,
    JobEnding,
    LeakDiagnosed,
    LimitRead,
    SetupRead,
    ShapeStudied,
    StepProfiled,
    TrainingBegan,
    WorkersRead,
)
from memwatch.alerting.job_state import JobState
from memwatch.alerting.queries import LeakQuery
from memwatch.memory import HOST, WORKERS, Memory
from memwatch.phases import Loop
from memwatch.recording.model import Finding
from memwatch.rules.leak import LEAST_GROWTH, WORKERS_LEAST_GROWTH, Forecast, Leak, Level, without_repeats
from memwatch.rules.leak_verdict import Gauge, HostEvidence, LeakJudge, Room, Verdict
from memwatch.wording import format_bytes, format_duration

_WORDS = {Loop.EVALUATION: ("in evaluation", "call"), Loop.SETUP: ("with no steps seen", "s")}
_LOOP, _POSITION, _SIZE = attrgetter("loop"), attrgetter("position"), attrgetter("shape.size")
_NO_ROOM = Forecast("critical", 0, 0.0)
# At a failed allocation, a container that outweighs all but this share of the leak must hold some of it.
_SHARE_IN_ONE_HOLDER = 0.75


@dataclass
class OpenLeak:
    """One leak of one memory, from its verdict until that is withdrawn."""

    number: int
    verdict: Verdict
    judged_step: int
    finding: Finding = field(default_factory=Finding)
    is_diagnosed: bool = False
    # Set when it has made an allocation fail, for as long as that is the latest news of it.
    failed_at_level: int | None = None
    least_holder_bytes: float | None = None


class LeakDetector:
    """Gives one `leak` for each memory."""

    name = "the leak rule"

    def __init__(self, state: JobState, host_least_growth: int | None = None) -> None:
        self._state = state
        self._least_growth = {HOST: host_least_growth or LEAST_GROWTH, WORKERS: WORKERS_LEAST_GROWTH}
        self._host = HostEvidence()
        self._judges: dict[Memory, LeakJudge] = {}
        self._open: dict[Memory, OpenLeak] = {}
        self._numbers = count(1)
        self._first_use: dict[Memory, int] = {}
        self._workers: Level | None = None  # read, and not yet judged
        self._steps = self._shapes = self._convolution_passes = 0
        self._is_ending = self._wants_last_answers = False

    def observe(self, event: Event) -> None:
        match event:
            case LeakDiagnosed(memory, number, finding, is_final):
                if (leak := self._open.get(memory)) and leak.number == number:
                    leak.finding, leak.is_diagnosed = leak.finding | (finding or Finding()), is_final
            case JobEnded(status):
                self._wants_last_answers = status != "terminated"  # which has little time left
            case _ if self._is_ending:
                pass
            case Intervals(items):
                self._observe_intervals(items)
            case WorkersRead(steps, sizes) if sizes:
                self._observe_workers(Level(steps, sum(sizes)))
            case LimitRead(steps, usage) if usage:
                self._host.limit.observe(steps, usage.used)
            case SetupRead(memory, second, level) if not self._steps:
                self._judge(memory, Gauge(Loop.SETUP), [Level(second, level)])
            case StepProfiled():
                self._first_use = dict(event.first_use)
            case ShapeStudied(passes):
                self._convolution_passes = passes
            case TrainingBegan():
                self._host, self._judges, self._open, self._workers, self._steps = HostEvidence(), {}, {}, None, 0
            case JobEnding():
                self._is_ending = True

    def conditions(self) -> list[Condition]:
        return [_condition(memory, leak) for memory, leak in self._open.items()]

    def queries(self) -> list[LeakQuery]:
        return [
            LeakQuery(
                memory,
                leak.number,
                leak.verdict.leak.bytes_per_step,
                self._position(memory, leak.verdict.loop),
                self._wants_last_answers or leak.failed_at_level is not None,
                leak.least_holder_bytes,
            )
            for memory, leak in self._open.items()
            if not leak.is_diagnosed and leak.verdict.loop is not Loop.SETUP
        ]

    def growth(self, memory: Memory) -> Leak | None:
        """Also what is too young or too harmless for an alert."""
        found = self._judge_of(memory).growth()
        return found[1] if found else None

    def in_hindsight(self, memory: Memory) -> Leak | None:
        return self._judge_of(memory).in_hindsight()

    def blame(self, memory: Memory, leak: Leak, allocated: int | None) -> OpenLeak:
        """The leak has ended in a failed allocation."""
        found, before = self._judge_of(memory).growth(), self._open.get(memory)
        if before:
            leak = leak._replace(onset_step=min(leak.onset_step, before.verdict.leak.onset_step))
        blamed = self._hold(memory, Verdict(found[0].loop if found else Loop.TRAINING, leak, _NO_ROOM))
        blamed.failed_at_level = self._state.memories[memory].level or 0
        blamed.least_holder_bytes = allocated and allocated - _SHARE_IN_ONE_HOLDER * leak.grown_bytes
        blamed.is_diagnosed &= bool(blamed.finding.get("holder"))
        return blamed

    def _position(self, memory: Memory, loop: Loop) -> int:
        return self._state.steps if loop.counts_steps else self._judge_of(memory).position(loop)

    def _observe_intervals(self, intervals: Sequence[Interval]) -> None:
        state = self._state
        if state.steps != self._steps:
            self._steps = state.steps
            for memory, judge in self._judges.items():
                before = judge.verdict
                judge.end_loops((Loop.EVALUATION, Loop.SETUP), self._room(memory))
                self._follow(memory, before)
        for memory, (read, readings) in state.batch.items():
            self._judge_loops(memory, read, [reading.allocated for reading in readings])
        self._shapes = max(self._shapes, *[interval.shape.number for interval in intervals])
        if read := [interval for interval in intervals if interval.host]:
            self._observe_host(read)
        for memory, leak in list(self._open.items()):
            # The job has caught the error and let go of what had leaked.
            level, failed_at = state.memories[memory].level or 0, leak.failed_at_level
            if failed_at is not None and level < failed_at - leak.verdict.leak.grown_bytes / 2:
                del self._open[memory]

    def _observe_host(self, intervals: Sequence[Interval]) -> None:
        last, host = intervals[-1], self._host
        host.transient = self._state.host.transient
        by_steps = last.loop and last.loop.counts_steps
        if by_steps and last.host:
            if last.host.claimed is not None:
                host.preallocation.observe(last.position, last.host.claimed, last.host.mapped)
            host.plans.observe(last.position, self._shapes, self._convolution_passes)
        self._judge_loops(HOST, intervals, [interval.host.held for interval in intervals if interval.host])
        if by_steps and last.loop and last.host:
            self._judge(HOST, Gauge(last.loop, is_resident=True), [Level(last.position, last.host.anonymous)])

    def _observe_workers(self, level: Level) -> None:
        """A reading is judged only once the job has gone on: workers that exit after its last step resolve nothing."""
        before = self._workers
        if before is None or before.position != level.position:
            self._workers = level
            if before and before.position < level.position:
                self._judge(WORKERS, Gauge(Loop.TRAINING), [before])

    def _judge_loops(self, memory: Memory, intervals: Sequence[Interval], held: Sequence[int]) -> None:
        rounds = zip(map(_POSITION, intervals), held, map(_SIZE, intervals), strict=True)
        levels = [*map(tuple.__new__, repeat(Level), rounds)]  # without a Python call for each
        for loop in dict.fromkeys(map(_LOOP, intervals)):
            # An evaluation that a step has followed is over.
            since = self._steps if loop is Loop.EVALUATION else 0
            every = [*compress(levels, [each.loop is loop and each.steps >= since for each in intervals])]
            if loop and every:
                self._judge(memory, Gauge(loop), every if memory is HOST else without_repeats(every))

    def _judge(self, memory: Memory, gauge: Gauge, levels: Iterable[Level]) -> None:
        judge = self._judge_of(memory)
        judge.first_use, before = self._first_use.get(memory, 0), judge.verdict
        judge.observe(gauge, levels, self._room(memory))
        self._follow(memory, before)

    def _follow(self, memory: Memory, before: Verdict | None) -> None:
        verdict = self._judges[memory].verdict
        if verdict is before:
            return
        if verdict:
            self._hold(memory, verdict)
        else:
            self._open.pop(memory, None)

    def _hold(self, memory: Memory, verdict: Verdict) -> OpenLeak:
        leak = self._open.get(memory) or OpenLeak(next(self._numbers), verdict, 0)
        leak.verdict, leak.judged_step = verdict, self._state.steps
        leak.failed_at_level = leak.least_holder_bytes = None
        self._open[memory] = leak
        return leak

    def _judge_of(self, memory: Memory) -> LeakJudge:
        if memory not in self._judges:
            self._judges[memory] = LeakJudge(memory, self._least_growth.get(memory, LEAST_GROWTH), self._host)
        return self._judges[memory]

    def _room(self, memory: Memory) -> Room:
        state, now = self._state, self._state.clock.wall()
        seconds_left = state.ends_at - now if state.ends_at and state.ends_at > now else None
        own = state.memories[memory]
        return Room(own.headroom(now), own.limit, seconds_left, state.seconds_per_position)


def _condition(memory: Memory, open_leak: OpenLeak) -> Condition:
    (loop, leak, outlook, with_others), finding = open_leak.verdict, open_leak.finding
    since, unit = _WORDS.get(loop, (f"since step {leak.onset_step:,}", "step"))
    summary = f"leak on {memory} {since}: +{format_bytes(leak.bytes_per_step)}/{unit}"
    if with_others:
        summary += f" (+{format_bytes(with_others.bytes_per_step)}/step with all that share its limit)"
    if outlook.steps_to_oom == 0:
        summary += f", which has taken {format_bytes(leak.grown_bytes)} and left no room"
    elif outlook.steps_to_oom is not None and outlook.seconds_to_oom is not None:
        summary += f", out of memory in about {format_duration(outlook.seconds_to_oom)}"
        if loop.counts_steps:
            summary += f" (step {open_leak.judged_step + outlook.steps_to_oom:,})"
    details = Details(
        bytes_per_step=None if loop is Loop.SETUP else leak.bytes_per_step,
        onset_step=leak.onset_step if loop.counts_steps else open_leak.judged_step,
        steps_to_oom=None if loop is Loop.SETUP else outlook.steps_to_oom,
        seconds_to_oom=outlook.seconds_to_oom,
    )
    is_answered = (finding.get("holder") and finding.get("lines")) or (open_leak.is_diagnosed and finding.get("cause"))
    headline = f"what grows on {memory}:" if is_answered else None
    return Condition(Key("leak", memory), outlook.severity, summary, {**details, **finding}, headline, open_leak.number)
