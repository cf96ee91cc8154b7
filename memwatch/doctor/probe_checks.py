"""Checks of what memwatch sees in a job, and of what it must leave alone."""

import math
from typing import Any

from memwatch.doctor.redact import redact
from memwatch.doctor.result import Failed, Skipped
from memwatch.doctor.runner import Facts, Runner
from memwatch.wording import format_bytes

_PASSES = ("forward", "backward_data", "backward_weights")


def steps(runner: Runner) -> str:
    facts, process = runner.watched("steps", on_gpu=False)
    if process["steps"] != facts["steps"]:
        raise _failure(process, f"{process['steps']} steps were seen of {facts['steps']}")
    if [shape["inputs"] for shape in process["shapes"]] != [[facts["inputs"]]]:
        raise _failure(process, "the batch's shape was not seen")
    if not process["host"]["rss_bytes"]:
        raise _failure(process, "the host's memory was not read")
    if process["degraded"]:
        raise _failure(process, "a part of memwatch was off")
    return f"{facts['steps']} steps on the CPU were seen, with their shape and memory"


def peaks(runner: Runner, machine: Facts) -> str:
    facts, process = runner.watched("peaks")
    torch_s = runner.unwatched("peaks")
    for name in ("peak", "peak_after_reset"):
        if facts[name] != torch_s[name]:
            raise Failed(f"max_memory_allocated() is {facts[name]:,} with memwatch and {torch_s[name]:,} without")
    if (ours := _device(process)["peak_bytes"]) != torch_s["peak"]:
        raise _failure(process, f"memwatch's peak is {ours or 0:,} bytes and torch's {torch_s['peak']:,}")
    return f"memwatch's peak is torch's, {ours:,} bytes, and the job's own counters are unchanged"


def cudnn(runner: Runner, machine: Facts) -> str:
    if not machine["cudnn"] or not machine["cuda"]:
        raise Skipped("this torch has no cuDNN")
    process = runner.watched("cudnn").process
    rows = process["convolutions"]
    if rows and not any(row["backend"] in ("cudnn", None) for row in rows):
        raise Skipped("torch did not choose cuDNN")
    engines = {row["pass"]: row["engine"] for row in rows if row["engine"] is not None}
    if missing := [name for name in _PASSES if name not in engines]:
        raise _failure(process, f"no engine was read for {', '.join(missing)}")
    return "engines were read: " + ", ".join(f"{name} {engines[name]}" for name in _PASSES)


def nvml(runner: Runner, machine: Facts) -> str:
    process = runner.watched("nvml").process
    device = _device(process)
    if device["free_bytes"] is None:
        raise _failure(process, "NVML gave no reading")
    if not device["outside_torch_bytes"]:
        raise _failure(process, "NVML does not show our process, as in a container that shares its GPU")
    return f"NVML finds our process, which holds {format_bytes(device['outside_torch_bytes'])} outside torch"


def oom(runner: Runner, machine: Facts) -> str:
    if machine["allocator"] != "native":
        raise Skipped("only torch's native allocator reports an OOM that the job catches")
    facts, process = runner.watched("oom")
    if not facts["requested"]:
        raise Skipped("torch did not refuse a request beyond the job's limit")
    if not (alerts := [each for each in process["alerts"] if (each["kind"], each["memory"]) == ("oom", "cuda:0")]):
        raise _failure(process, "an OOM that the job caught raised no alert")
    if (requested := (alerts[0]["post_mortem"] or {}).get("requested_bytes")) != facts["requested"]:
        raise _failure(process, f"the alert gives {requested} bytes for a request of {facts['requested']}")
    return f"a refused request for {format_bytes(requested)} was observed, and the job went on"


def graph_capture(runner: Runner, machine: Facts) -> str:
    facts, torch_s = runner.watched("graph_capture").facts, runner.unwatched("graph_capture")
    if facts["peak"] != torch_s["peak"]:
        raise Failed(f"the job's peak is {facts['peak']:,} bytes with memwatch and {torch_s['peak']:,} without")
    return _with_same_losses("a captured step took the same memory", facts, torch_s, tolerance=0)


def reduce_overhead(runner: Runner, machine: Facts) -> str:
    # Watched first, so that it is memwatch that sees the compiler work. The second run finds the cache.
    facts, torch_s = runner.watched("reduce_overhead").facts, runner.unwatched("reduce_overhead")
    if not torch_s["replays"]:
        raise Skipped("even without memwatch, torch replayed no graph")
    if facts["replays"] != torch_s["replays"]:
        raise Failed(f"{facts['replays']} graphs were replayed with memwatch and {torch_s['replays']} without")
    # Inductor picks kernels by their timing, and with them the order of a sum.
    return _with_same_losses(f"one compilation and the same {facts['replays']} replays", facts, torch_s, tolerance=1e-4)


GPU_CHECKS = {check.__name__: check for check in (peaks, cudnn, nvml, oom, graph_capture, reduce_overhead)}


def _with_same_losses(seen: str, facts: Facts, torch_s: Facts, tolerance: float) -> str:
    for number, (ours, theirs) in enumerate(zip(facts["losses"], torch_s["losses"], strict=True), 1):
        if not math.isclose(ours, theirs, rel_tol=tolerance):
            raise Failed(f"loss {number} is {ours} with memwatch and {theirs} without")
    if not torch_s["computes"]:
        raise Skipped(f"{seen}, but this GPU is simulated and computes no result to compare")
    return f"{seen}, with the same losses"


def _device(process: dict[str, Any]) -> dict[str, Any]:
    if not process["devices"]:
        raise _failure(process, "the GPU was not seen")
    device: dict[str, Any] = process["devices"][0]
    return device


def _failure(process: dict[str, Any], seen: str) -> Failed:
    return Failed("; ".join([seen, *map(redact, process["degraded"])]))
