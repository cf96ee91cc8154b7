"""The whole verdict on one memory: the leak rule for each loop, less the growth that is known to be harmless."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from memwatch.memory import HOST, Memory
from memwatch.phases import Loop
from memwatch.rules.bounded import PlanCaches, Preallocation
from memwatch.rules.leak import RESIDENT_LEAST_GROWTH, Forecast, Leak, LeakRule, Level, SharedLimit, forecast

# An evaluation that collects its outputs, or a job that loads its data, grows for a while and then stops.
QUIET_POSITIONS = {Loop.EVALUATION: 2000, Loop.SETUP: 120}
_SHARE_THAT_ALWAYS_MATTERS = 0.25
# With varying shapes, a healthy heap was seen to gain eight times a step's transient memory in freed pieces.
_FRAGMENTED_STEPS = 20


class Gauge(NamedTuple):
    """One run of comparable levels."""

    loop: Loop
    is_resident: bool = False  # the host's resident pages, which catch what pins a fragmented heap


# The first that shows a leak gives the verdict.
_GAUGES = (
    *(Gauge(loop, is_resident) for is_resident in (False, True) for loop in (Loop.TRAINING, Loop.INFERENCE)),
    Gauge(Loop.EVALUATION),
    Gauge(Loop.SETUP),
)


class Room(NamedTuple):
    """What a forecast needs to know."""

    headroom: int | None  # the limit less the recent peak
    limit: int | None
    seconds_left: float | None  # until the scheduler ends the job
    seconds_per_position: Callable[[Loop], float | None]


class Verdict(NamedTuple):
    """A leak that is worth an alert."""

    loop: Loop
    leak: Leak
    outlook: Forecast
    with_others: Leak | None = None  # the rate of all that leak into the same limit, if there are others


class HostEvidence:
    """What can explain growth on the host, or hasten its end."""

    def __init__(self) -> None:
        self.limit, self.preallocation, self.plans = SharedLimit(), Preallocation(), PlanCaches()
        self.transient = 0  # the most that a step or its batch has taken


class LeakJudge:
    """Keeps `verdict` true of one memory."""

    def __init__(self, memory: Memory, least_growth: int, host: HostEvidence) -> None:
        self.verdict: Verdict | None = None
        self.first_use = 0  # bytes that parameters needed when they began to train
        self._memory, self._least_growth, self._host = memory, least_growth, host
        self._rules: dict[Gauge, LeakRule] = {}
        self._positions: dict[Gauge, int] = {}

    def observe(self, gauge: Gauge, levels: Iterable[Level], room: Room) -> None:
        if gauge not in self._rules:
            self._rules[gauge] = LeakRule(RESIDENT_LEAST_GROWTH if gauge.is_resident else self._least_growth)
        rule, last, judged = self._rules[gauge], self._positions.get(gauge, -1), False
        rule.headroom = room.headroom
        for position, level, size in levels:
            if position > last:
                judged |= rule.observe(last := position, level - self.first_use, size)
        self._positions[gauge] = last
        if judged:
            self.verdict = self._judge(room)

    def end_loops(self, loops: Sequence[Loop], room: Room) -> None:
        if ended := [gauge for gauge in self._rules if gauge.loop in loops]:
            for gauge in ended:
                del self._rules[gauge]
                self._positions.pop(gauge, None)
            self.verdict = self._judge(room)

    def position(self, loop: Loop) -> int:
        return self._positions.get(Gauge(loop), 0)

    def growth(self) -> tuple[Gauge, Leak] | None:
        """What the rule has found, harmless or not."""
        return next(((gauge, rule.leak) for gauge in _GAUGES if (rule := self._rules.get(gauge)) and rule.leak), None)

    def in_hindsight(self) -> Leak | None:
        rule = self._rules.get(Gauge(Loop.TRAINING)) or self._rules.get(Gauge(Loop.INFERENCE))
        return rule.in_hindsight() if rule else None

    def _judge(self, room: Room) -> Verdict | None:
        if not (growth := self.growth()):
            return None
        (gauge, leak), standing = growth, self.verdict
        loop, whole = gauge.loop, leak
        if self._memory.counts_towards is HOST and loop.counts_steps:
            if self._memory is HOST and not standing and self._is_bounded(leak, room):
                return None
            whole = self._host.limit.with_the_others(leak)
        pace = room.seconds_per_position(loop)
        outlook = forecast(whole, room.headroom if pace else None, room.limit, pace or 0.0, room.seconds_left)
        if room.limit is None or leak.grown_bytes < _SHARE_THAT_ALWAYS_MATTERS * room.limit:
            if loop is Loop.SETUP:
                outlook = outlook._replace(severity="info")
            elif gauge.is_resident and leak.grown_bytes < _FRAGMENTED_STEPS * self._host.transient:
                return None
        if outlook.severity == "info" and not standing and self._positions[gauge] < QUIET_POSITIONS.get(loop, 0):
            return None
        with_others = None if whole is leak else whole
        if standing and standing.loop is loop:  # the rule looks back only so far, so its onset would drift
            leak = leak._replace(onset_step=min(leak.onset_step, standing.leak.onset_step))
        return Verdict(loop, leak, outlook, with_others)

    def _is_bounded(self, leak: Leak, room: Room) -> bool:
        return self._host.preallocation.explains(leak, room.headroom) or self._host.plans.explain(leak, room.headroom)
