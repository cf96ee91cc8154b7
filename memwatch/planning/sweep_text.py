"""A sweep as text for a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from memwatch.planning.sweep_result import LargestBatch, Measurement, Remedy, Sweep, SweptShape
from memwatch.views.convolution import describe_algorithm, describe_convolution
from memwatch.wording import MIB, format_bytes, format_inputs


def render_sweep(sweep: Sweep) -> RenderableType:
    shapes = sweep["shapes"]
    passes = "forward and backward" if sweep["backward"] else "forward under no_grad"
    cliffs = [shape for shape in shapes if shape["cliff"]]
    parts: list[RenderableType] = [Text(f"Peak memory of {passes} on {sweep['device']}\n"), _table(shapes), Text()]
    for cliff in cliffs:
        if cliff["remedies"]:
            parts += _cliff(cliff, next(shape for shape in shapes if shape["inputs"] == cliff["neighbour"]))
    parts.append(Text(f"{_count(len(cliffs), 'cliff')} in {_count(len(shapes), 'shape')}.", "bold"))
    if largest := sweep["largest_batch"]:
        parts.append(Text(_largest_batch(largest)))
    return Group(*parts, *(Text(f"Note: {reason}.") for reason in sweep["degraded"]))


def _count(count: int, noun: str) -> str:
    return f"{count or 'No'} {noun}{'' if count == 1 else 's'}"


def _peak(shape: Measurement) -> str:
    if shape["peak_bytes"] is None:
        return "out of memory" if shape["oom"] else "failed"
    return format_bytes(shape["peak_bytes"])


def _workspace(shape: Measurement) -> str:
    if not (row := shape["convolution"]) or shape["peak_bytes"] is None:
        return ""
    size = "" if row["workspace_bytes"] is None else f"{format_bytes(row['workspace_bytes'])}, "
    return size + describe_algorithm(row)


def _table(shapes: list[SweptShape]) -> Table:
    peak = Column("peak", justify="right", no_wrap=True)
    last = "largest workspace" if any(shape["convolution"] for shape in shapes) else ""
    table = Table(Column("input", overflow="fold"), peak, Column(no_wrap=True), last, box=None, pad_edge=False)
    for shape in shapes:
        cells = format_inputs(shape["inputs"]), _peak(shape), "cliff" if shape["cliff"] else ""
        style = "bold red" if shape["cliff"] else None
        table.add_row(*map(Text, cells), Text(shape["error"] or _workspace(shape)), style=style)
    return table


def _cliff(cliff: SweptShape, neighbour: SweptShape) -> Iterator[RenderableType]:
    needs = "runs out of memory" if cliff["oom"] else f"needs {_peak(cliff)}"
    beside = f"{format_inputs(neighbour['inputs'])} needs {_peak(neighbour)}"
    yield Text(f"{format_inputs(cliff['inputs'])} {needs}; {beside}", "bold")
    row, excess = cliff["convolution"], (cliff["peak_bytes"] or 0) - (neighbour["peak_bytes"] or 0)
    if row and (row["workspace_bytes"] or 0) >= excess / 2 > 0:
        yield Padding(Text(describe_convolution(row)), (0, 0, 0, 2), expand=False)
    table = Table("tried", Column("peak", justify="right", no_wrap=True), "effect", box=None, pad_edge=False)
    for remedy in cliff["remedies"]:
        table.add_row(*map(Text, (remedy["how"], _peak(remedy), _effect(remedy))))
    yield Padding(table, (0, 0, 1, 2), expand=False)


def _effect(remedy: Remedy) -> str:
    saved, search = remedy["saves_bytes"], remedy["search_peak_bytes"]
    if remedy["removes_cliff"]:
        costly_search = search and search > 1.5 * (remedy["peak_bytes"] or 0)
        return "removes the cliff" + (f", after a search of {format_bytes(search or 0)}" if costly_search else "")
    if saved is None or abs(saved) < MIB:
        return remedy["error"] or "none"
    return f"{format_bytes(abs(saved))} {'less' if saved > 0 else 'more'}"


def _largest_batch(largest: LargestBatch) -> str:
    batch = f"{largest['batch']:,} ({format_inputs(largest['inputs'])})"
    if not largest["measured"]:
        batch = f"about {batch}, scaled to the free memory"
    elif largest["at_least"]:
        batch = f"at least {batch}"
    return f"Largest batch that fits, without optimizer state: {batch}."
