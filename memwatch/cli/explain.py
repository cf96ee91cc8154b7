import gc
import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer


def explain(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FACTORY",
            help="What builds the model, as in torchvision.models:resnet50 or nets/unet.py:UNet.",
        ),
    ],
    inputs: Annotated[
        list[str],
        typer.Option(
            "--input",
            metavar="SHAPE",
            help="A tensor to call the model with, as in 96x3x256x256 or input_ids=8x512:int64. Repeat it for more.",
        ),
    ],
    no_grad: Annotated[bool, typer.Option("--no-grad", help="Evaluation: forward only, under no_grad.")] = False,
    autocast: Annotated[str | None, typer.Option(metavar="bf16|fp16", help="Run forward under autocast.")] = None,
    optimizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Count the state and step of sgd, sgd-momentum, adam, adamw and others."),
    ] = None,
    capacity: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Find the largest batch that fits, as in 24GiB.")
    ] = None,
    batch_dim: Annotated[int, typer.Option(metavar="N", help="The inputs' batch dimension.")] = 0,
    advice: Annotated[bool, typer.Option(help="Try changes that may lower the peak.")] = True,
    all_layers: Annotated[bool, typer.Option("--all-layers", help="List every layer, in order.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show where a step's memory goes, with no GPU."""
    gc.set_threshold(200_000)  # By default, a quarter of the time goes to scanning torch's and transformers' objects.
    from rich.console import Console

    from memwatch.planning.explain import explain_target
    from memwatch.planning.explanation_text import render_explanation
    from memwatch.planning.targets import load_factory, parse_inputs

    calls = parse_inputs(inputs)
    with redirect_stdout(sys.stderr):  # What the model prints must not land in the JSON.
        explanation = explain_target(
            load_factory(target),
            calls,
            no_grad=no_grad,
            autocast=autocast,
            optimizer=optimizer,
            capacity=capacity,
            batch_dim=batch_dim,
            advice=advice,
        )
    gc.freeze()  # They are not scanned at exit either.
    if as_json:
        print(json.dumps(explanation, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(render_explanation(explanation, all_layers))
