"""Runs a model on a range of shapes, marks the cliffs, and measures what would remove them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from memwatch.errors import MemwatchError
from memwatch.planning.sweep_batch import estimate_largest_batch, search_largest_batch
from memwatch.planning.sweep_cliffs import find_cliffs, is_cliff_beside
from memwatch.planning.sweep_process import SweepProcess
from memwatch.planning.sweep_result import Measurement, Remedy, Sweep, SweptShape
from memwatch.planning.sweep_worker import Setup
from memwatch.planning.targets import Input, describe_failure, parse_inputs
from memwatch.wording import MIB, format_bytes, format_inputs

MOST_REMEDIED = 5  # cliffs, highest first

Target = str | torch.nn.Module | Callable[[], torch.nn.Module]


class _Change(NamedTuple):
    """A remedy to measure on a cliff."""

    name: str
    how: str
    setup: Setup


def sweep(
    target: Target,
    *inputs: str,
    device: str | None = None,
    no_grad: bool = False,
    remedies: bool = True,
    largest_batch: bool = True,
    progress: bool = True,
) -> Sweep:
    """Measures forward and backward on each shape that `inputs` describe, such as "1..32x512x2x64".

    `target` is "MODULE:FACTORY", a model, or a function that builds one. It runs in another process, so the model
    and this process's memory are left as they were.
    """
    if not all(isinstance(spec, str) for spec in inputs):
        raise MemwatchError("give each input of a sweep as a string, such as '1..32x512x2x64'")
    calls = parse_inputs(inputs)
    place = _choose_device(device)
    setup = Setup(_portable(target), place, backward=not no_grad)
    console = Console(stderr=True)
    shown = progress and (console.is_terminal or console.is_jupyter)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        with closing(SweepProcess(setup)) as process:
            measured = [process.measure(call) for call in bar.track(calls, description="shapes")]
            if all(each["error"] for each in measured):
                raise MemwatchError(f"no shape ran; {format_inputs(measured[0]['inputs'])}: {measured[0]['error']}")
            cliffs = find_cliffs(measured)
            shapes = [SweptShape(**each, cliff=False, neighbour=None, remedies=[]) for each in measured]
            for index, neighbour in cliffs.items():
                shapes[index]["cliff"], shapes[index]["neighbour"] = True, shapes[neighbour]["inputs"]
            last = next(call for call, each in zip(calls[::-1], measured[::-1], strict=True) if not each["error"])
            largest = None
            if largest_batch and place == "cpu":
                largest = estimate_largest_batch(last, shapes)
            elif largest_batch:
                task = bar.add_task("largest batch", total=None)
                largest = search_largest_batch(last, shapes, process.measure)
                bar.remove_task(task)
        if remedies and cliffs:
            _try_remedies(setup, calls, shapes, cliffs, bar)
    degraded = [process.degraded] if process.degraded else []
    return Sweep(device=place, backward=setup.backward, shapes=shapes, largest_batch=largest, degraded=degraded)


def _choose_device(name: str | None) -> str:
    gpus = torch.cuda.device_count()
    name = name or ("cuda" if gpus else "cpu")
    if not (parts := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", name)):
        raise MemwatchError(f"the device must be cpu, cuda or cuda:N, not {name[:40]!r}")
    index = int(parts[1] or 0)
    if name != "cpu" and index >= gpus:
        raise MemwatchError(f"there is no device {name}: torch sees {gpus} CUDA device{'' if gpus == 1 else 's'}")
    return name if name == "cpu" else f"cuda:{index}"


def _portable(target: Target) -> str | bytes:
    if isinstance(target, str):
        return target
    try:
        model = target if isinstance(target, torch.nn.Module) else target()
        # Unlike pickle, it can send a class that was defined in a script or a notebook.
        pickled: bytes = cloudpickle.dumps(model)
    except Exception as error:
        raise MemwatchError(f"cannot build or copy the model: {describe_failure(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise MemwatchError(f"the factory must return a torch.nn.Module, not {type(model).__name__}")
    return pickled


def _try_remedies(
    setup: Setup, calls: Sequence[Sequence[Input]], shapes: Sequence[SweptShape], cliffs: dict[int, int], bar: Progress
) -> None:
    worst = sorted(cliffs, key=lambda index: -(shapes[index]["peak_bytes"] or float("inf")))[:MOST_REMEDIED]
    changes = list(_changes(setup, shapes[worst[0]], max(shapes[cliffs[index]]["peak_bytes"] or 0 for index in worst)))
    for change in bar.track(changes, description="remedies"):
        with closing(SweepProcess(change.setup)) as process:
            for index in worst:
                trial = process.measure(calls[cliffs[index] if change.name == "neighbour" else index])
                shapes[index]["remedies"].append(_judge(change, trial, shapes[index], shapes[cliffs[index]]))


def _changes(setup: Setup, cliff: Measurement, cheap_peak: int) -> Iterator[_Change]:
    yield _Change("neighbour", "use the shape", setup)
    if not (convolution := cliff["convolution"]):
        return
    if len(convolution["weight"]) > 3:
        layout = "channels_last" if len(convolution["weight"]) == 4 else "channels_last_3d"
        yield _Change("channels_last", f"memory_format=torch.{layout}", setup._replace(channels_last=True))
    if setup.device == "cpu":
        return
    yield _Change("deterministic", "cudnn.deterministic = True", setup._replace(deterministic=True))
    yield _Change("benchmark", "cudnn.benchmark = True", setup._replace(benchmark=True))
    cap = max(1, min(256, (convolution["workspace_bytes"] or 0) // (4 * MIB)))
    yield _Change("workspace_cap", f"CUDNN_CONV_WSCAP_DBG={cap}", setup._replace(workspace_cap_mib=cap))
    # torch passes over an engine whose workspace it cannot allocate. The margin is for the allocator's rounding.
    ceiling = cheap_peak * 3 // 2 + 64 * MIB
    how = f"set_per_process_memory_fraction, at {format_bytes(ceiling)}"
    yield _Change("memory_ceiling", how, setup._replace(ceiling_bytes=ceiling))


def _judge(change: _Change, trial: Measurement, cliff: Measurement, neighbour: Measurement) -> Remedy:
    before, after = cliff["peak_bytes"], trial["peak_bytes"]
    return Remedy(
        **trial,
        change=change.name,
        how=f"{change.how} {format_inputs(trial['inputs'])}" if change.name == "neighbour" else change.how,
        saves_bytes=None if before is None or after is None else before - after,
        removes_cliff=after is not None and not is_cliff_beside(trial, neighbour),
    )
