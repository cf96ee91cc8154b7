"""Turns the early-warning rules' verdicts into alerts."""

from collections import defaultdict
from collections.abc import Sequence

from memwatch.agent.alerts import AlertBook
from memwatch.probes.cgroup import Usage
from memwatch.probes.cuda import DeviceProbe, Reading
from memwatch.rules.pressure import RETRY_WINDOW_STEPS, FragmentationRule, NearLimitRule
from memwatch.wording import format_bytes

SMALLER_STEP_ADVICE = "use a smaller batch, bf16 or checkpointing; `memwatch explain` ranks them by bytes saved"
FRAGMENTATION_ADVICE = (
    "launch with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad inputs to a few sizes if that is set already"
)


class Pressure:
    def __init__(self, alerts: AlertBook) -> None:
        self._alerts = alerts
        self._near: defaultdict[str, NearLimitRule] = defaultdict(NearLimitRule)
        self._fragmentation: defaultdict[str, FragmentationRule] = defaultdict(FragmentationRule)

    def observe_device(self, device: DeviceProbe, readings: Sequence[Reading], highest: int, step: int) -> None:
        near, fragmentation, limit = self._near[device.name], self._fragmentation[device.name], max(device.limit, 1)
        if near.is_at_rest(highest / limit) and fragmentation.is_at_rest(readings[-1].retries):
            return
        near_changed = fragmentation_changed = False
        for _, _, peak, _, _, split_peak, retries, ooms in readings:
            near_changed |= near.observe(peak / limit)
            fragmentation_changed |= fragmentation.observe(step, retries, ooms, peak, split_peak, limit)
        if near_changed:
            others = device.driver and device.driver.others
            cause = f"other processes hold {format_bytes(others)} of this GPU" if others else None
            self._tell_near(device.name, "step peaks reach", limit, step, cause, SMALLER_STEP_ADVICE)
        if fragmentation_changed:
            self._tell_fragmentation(device.name, fragmentation, step)

    def observe_host(self, usage: Usage, step: int) -> None:
        if self._near["host"].observe(usage.used / usage.limit):
            advice = "ask for more memory, or use fewer DataLoader workers or a lower prefetch_factor"
            self._tell_near("host", "memory in use reaches", usage.limit, step, None, advice)

    def _tell_near(self, memory: str, what: str, limit: int, step: int, cause: str | None, advice: str) -> None:
        rule = self._near[memory]
        if rule.severity is None:
            self._alerts.resolve("near_oom", memory, step)
        elif not self._is_leaking(memory):
            trend = "more than at first" if rule.severity == "warning" else "steadily"
            summary = f"{memory} is nearly full: {what} {rule.share:.0%} of the {format_bytes(limit)} limit, {trend}"
            self._alerts.fire("near_oom", memory, rule.severity, step, summary, cause=cause, advice=advice)

    def _tell_fragmentation(self, memory: str, rule: FragmentationRule, step: int) -> None:
        if rule.severity is None:
            self._alerts.resolve("fragmentation", memory, step)
        elif not self._is_leaking(memory):
            summary = (
                f"fragmentation on {memory}: the allocator had to flush its cache in {len(rule.retry_steps)} of the "
                f"last {min(step, RETRY_WINDOW_STEPS)} steps, with up to {format_bytes(rule.split)} free but in pieces"
            )
            self._alerts.fire("fragmentation", memory, rule.severity, step, summary, advice=FRAGMENTATION_ADVICE)

    def _is_leaking(self, memory: str) -> bool:
        """A leak that fills the memory is the cause, and has its own alert."""
        leaks = (self._alerts.firing("leak", name) for name in {memory, memory.replace("host", "workers")})
        return any(leak and leak["severity"] != "info" for leak in leaks)
