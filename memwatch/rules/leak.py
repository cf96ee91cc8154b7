"""Decides whether the memory held between steps keeps growing, and how soon that will hurt."""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from memwatch.recording.model import Severity
from memwatch.rules.floor import Floor
from memwatch.rules.size_effect import SizeEffect
from memwatch.rules.trend import Scale, Trend

# Library caches and logged numbers take a few MiB in healthy jobs.
LEAST_GROWTH = 16 << 20
# Workers are measured in resident pages, which also count copy-on-write and freed heap.
WORKERS_LEAST_GROWTH = 24 << 20
# Resident memory counts freed heap, of which a healthy job may gain 100 MiB.
RESIDENT_LEAST_GROWTH = 256 << 20
# A shorter rise is warm-up, such as optimizer state made on first use...
LEAST_STEPS = 96
# ...unless every step gains, and its steps times its share of the headroom reach this: 30 steps that take a tenth.
HASTE = 3
# Growth must stand this far above the floor's own noise.
LEAST_WOBBLES = 12
# The narrowest slice, and the steps between judgements. Each further scale doubles it.
TICK = 12
HASTY_TICK = 3
# The slices that one scale looks back over: enough to overlap with the next scale.
REACH = 20
# The forecast of a standing leak is renewed at least this often.
MOST_QUIET_STEPS = 96

# A leak matters once it has taken either share. The second leaves time to warn before a tenth is gone.
SHARE_OF_LIMIT, SHARE_OF_HEADROOM = 0.04, 0.06
# A day, with a margin for the forecast's own error; an hour.
WARNING_SECONDS, CRITICAL_SECONDS = 30 * 3600, 3600
# A shared limit that fills this many times faster than a leak grows has others leaking too. Past the second figure,
# the leak has no real part in it.
SHARED_RATES = 1.5, 128


class Level(NamedTuple):
    """What a memory held at the end of one round of a loop."""

    position: int
    bytes: int
    input_size: int = 0


class Leak(NamedTuple):
    """Growth that the rule believes in."""

    onset_step: int
    bytes_per_step: int
    grown_bytes: int


class Forecast(NamedTuple):
    """How soon a leak will hurt."""

    severity: Severity
    steps_to_oom: int | None
    seconds_to_oom: float | None


def without_repeats(levels: list[Level]) -> list[Level]:
    """A level that stands still tells the rule nothing new. Both ends of the stretch stay, since they time a stair."""
    kept: list[Level] = []
    for _, (*most, last) in groupby(levels, attrgetter("bytes", "input_size")):
        kept += *most[::TICK], last
    return kept


class LeakRule:
    """Judges one series. Set `headroom` when it is known, so that a leak too fast to wait for is reported early."""

    def __init__(self, least_growth: int = LEAST_GROWTH) -> None:
        self.leak: Leak | None = None
        self.headroom: int | None = None
        self._least_growth = least_growth
        self._floor = Floor()
        self._size_effect = SizeEffect()
        self._every_step = Scale(1, LEAST_STEPS)
        self._scales = [Scale(TICK, REACH)]
        self._following: list[Scale] = []
        self._first_step: int | None = None
        self._last_step = self._due = self._renew_at = 0

    def observe(self, step: int, level: int, size: int = 0) -> bool:
        """Takes the bytes held after a step whose inputs had `size` elements. True if `leak` was judged anew."""
        held = self._size_effect.discount(step, level, size)
        self._floor.add(step, held)
        gap, self._last_step = step - self._last_step, step
        if step < self._due:
            return False
        self._judge_scales(step, gap)
        tick = HASTY_TICK if self._every_step.trend else TICK
        self._due = step - step % tick + tick
        if not self._following and not self.leak:
            return False
        for scale in self._following:
            if scale.trend and held < scale.trend.base + scale.trend.grown / 2:
                scale.drop(scale.trend)
        self._following = [scale for scale in self._following if scale.trend]
        before, self.leak = self.leak, self._verdict()
        if self.leak == before and (before is None or step < self._renew_at):
            return False
        self._renew_at = step + MOST_QUIET_STEPS
        return True

    def in_hindsight(self) -> Leak | None:
        """Once memory has run out, three even stairs that go on to the end are evidence enough."""
        floor, now = self._floor, self._last_step
        base = floor.since(min(2, now))
        grown = floor.since(now) - base
        first, middle, last = (floor.last_below(base + grown * sixths / 6) or 0 for sixths in (1, 3, 5))
        shorter, longer = sorted((middle - first, last - middle))
        if grown < self._least_growth or not 0 < longer <= 2 * shorter or now - last > 1.5 * longer:
            return None
        return Leak(first + 1, round(grown * 2 / 3 / (last - first)), round(grown))

    def _judge_scales(self, step: int, gap: int) -> None:
        if self._first_step is None:
            self._first_step = step
        while step - self._first_step > 4 * self._scales[-1].width:
            self._scales.append(Scale(2 * self._scales[-1].width, REACH))
        if self.headroom is not None:
            rate = (self._floor.since(step) - self._floor.since(step - TICK)) / TICK
            if self._every_step.trend or rate * LEAST_STEPS**2 >= HASTE * self.headroom:
                self._judge(self._every_step, step, gap)
        for scale in self._scales:
            if step < scale.due:
                break
            scale.due = step - step % scale.width + scale.width
            if scale.trend or 2 * scale.width > gap:
                self._judge(scale, step, gap)

    def _judge(self, scale: Scale, step: int, gap: int) -> None:
        # Trends are followed from half the size that counts, so that a sawtooth near that size is learnt in silence.
        trend = scale.find(self._floor, step, self._least_growth / 2)
        if trend:
            if not scale.trend:
                self._following.append(scale)
            scale.trend = trend
            scale.believed = scale.believed or self._is_convincing(trend, scale, step)
        elif scale.trend and scale.has_stalled(scale.trend, self._floor, step, gap):
            scale.drop(scale.trend)

    def _is_convincing(self, trend: Trend, scale: Scale, step: int) -> bool:
        doubt = max(LEAST_WOBBLES * scale.wobble, self._size_effect.doubt(trend.onset, step))
        if not trend.proven or trend.grown < max(self._least_growth, doubt):
            return False
        steps = step - trend.onset
        if scale is self._every_step and self.headroom is not None:
            return steps * trend.grown >= HASTE * (self.headroom + trend.grown)
        return steps >= LEAST_STEPS

    def _verdict(self) -> Leak | None:
        trends = [scale.trend for scale in self._following if scale.trend and scale.believed]
        if not trends:
            return None
        # The longest view measures best, but a sizeable faster leak on top of an old one decides the time left.
        grown = max(trend.grown for trend in trends)
        fastest = max(trend.rate for trend in trends if trend.grown >= grown / 4)
        best = max((trend for trend in trends if trend.rate > fastest / 2), key=lambda trend: trend.grown)
        return Leak(best.onset, max(round(best.rate), 1), round(grown))


class SharedLimit:
    """All that counts towards the host's limit. Ranks run the same code, so when one leaks, all usually do."""

    def __init__(self) -> None:
        self._rule = LeakRule()
        self._step = 0

    def observe(self, step: int, used: int) -> None:
        if step > self._step:
            self._step = step
            self._rule.observe(step, used)

    def with_the_others(self, own: Leak) -> Leak:
        whole = self._rule.leak
        if whole is None or not SHARED_RATES[0] < whole.bytes_per_step / own.bytes_per_step <= SHARED_RATES[1]:
            return own
        return whole._replace(grown_bytes=max(whole.grown_bytes, own.grown_bytes))


def forecast(
    leak: Leak, headroom: int | None, limit: int | None, step_seconds: float, seconds_left: float | None
) -> Forecast:
    """`headroom` is the limit less the recent step peak; `seconds_left` is the job's own time limit, if it has one."""
    if headroom is None:
        return Forecast("info", None, None)
    headroom = max(headroom, 0)
    steps = headroom // leak.bytes_per_step
    seconds = steps * step_seconds
    matters = leak.grown_bytes >= SHARE_OF_HEADROOM * (headroom + leak.grown_bytes) or (
        limit is not None and leak.grown_bytes >= SHARE_OF_LIMIT * limit
    )
    outlived = seconds_left is not None and seconds > seconds_left * WARNING_SECONDS / 86400
    if not matters or outlived or seconds > WARNING_SECONDS:
        return Forecast("info", steps, seconds)
    return Forecast("critical" if seconds <= CRITICAL_SECONDS else "warning", steps, seconds)
