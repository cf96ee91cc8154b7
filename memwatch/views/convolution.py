"""How a convolution's algorithm is written, in alerts and in tables."""

from memwatch.recording.model import Convolution
from memwatch.wording import format_bytes, format_shape

_PASSES = {"forward": "forward", "backward_data": "data gradient", "backward_weights": "weight gradient"}


def describe_algorithm(row: Convolution) -> str:
    if row["engine"] is not None:
        return f"cuDNN engine {row['engine']}" + (f" ({', '.join(row['notes'])})" if row["notes"] else "")
    if row["backend"] == "cudnn":
        return "cuDNN (algorithm unknown)"
    return f"torch's {row['backend']} backend" if row["backend"] else "an unknown algorithm"


def describe_convolution(row: Convolution) -> str:
    layer = row["module"] or f"the convolution with weight {format_shape(row['weight'])}"
    layer = f"layer {layer}" if layer[0].isdigit() else layer
    # Only cuDNN's log tells the two gradients apart.
    direction = _PASSES.get(row["pass"], row["pass"]) if row["engine"] is not None else row["pass"].partition("_")[0]
    size = row["workspace_bytes"]
    took = "ran" if size is None else f"took a {format_bytes(size)} workspace"
    change = "" if row["previous_engine"] is None else f", after a change from engine {row['previous_engine']}"
    return f"{layer} {direction}: {describe_algorithm(row)} {took}{change}"
