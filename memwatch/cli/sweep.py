import json
from typing import Annotated

import typer


def sweep(
    target: Annotated[str, typer.Argument(metavar="MODULE:FACTORY", help="What builds the model, as in net.py:build.")],
    inputs: Annotated[
        list[str],
        typer.Option(
            "--input",
            metavar="SHAPE",
            help="One for each tensor argument. Any size may be a range: 1..32x512x2x64, ids=8x64..512/64:int64.",
        ),
    ],
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    no_grad: Annotated[bool, typer.Option("--no-grad", help="Run forward only, in eval mode.")] = False,
    remedies: Annotated[bool, typer.Option(help="At a cliff, measure what would remove it.")] = True,
    largest_batch: Annotated[bool, typer.Option(help="Find the largest batch that fits. This fills the GPU.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Run each shape on the real device and mark the memory cliffs."""
    from rich.console import Console

    from memwatch.planning.sweep import sweep as run_sweep
    from memwatch.planning.sweep_text import render_sweep

    result = run_sweep(target, *inputs, device=device, no_grad=no_grad, remedies=remedies, largest_batch=largest_batch)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        Console().print(render_sweep(result))
