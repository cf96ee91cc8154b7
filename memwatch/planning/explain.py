"""Where a step's memory goes on a GPU, worked out with none."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from memwatch.errors import MemwatchError
from memwatch.planning.accounting import Account, OptimizerFactory, Step, account, failures_explained
from memwatch.planning.activations import ActivationSurvey
from memwatch.planning.advice import advise
from memwatch.planning.capacity import largest_batch
from memwatch.planning.ledger import CATEGORIES
from memwatch.planning.meta_copy import unwrapped
from memwatch.planning.meta_device import MetaDevice
from memwatch.planning.targets import Input, make_arguments
from memwatch.setting_values import parse_size

_OPTIMIZERS: dict[str, OptimizerFactory] = {
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw-fused": lambda parameters: torch.optim.AdamW([{"params": parameters, "fused": True}]),
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
_AUTOCAST = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}
_UNKNOWN = (
    "Not counted, because only a device can tell: cuDNN and cuBLAS workspaces, the CUDA context (hundreds of MiB), "
    "and memory that the allocator has cached but cannot use."
)


def explain(
    model: nn.Module,
    /,
    *inputs: Any,
    no_grad: bool = False,
    autocast: str | torch.dtype | None = None,
    optimizer: str | torch.optim.Optimizer | OptimizerFactory | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    capacity: int | str | None = None,
    batch_dim: int = 0,
    advice: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> dict[str, Any]:
    """Accounts for one step of `model(*inputs, **keyword_inputs)` on a GPU, on a copy that takes no memory.

    `optimizer` is a name such as "adamw", an optimizer, or a function from parameters to one. `loss` maps the
    model's output to a scalar. `capacity`, in bytes or like "24GiB", asks for the largest batch that fits. `kwargs`
    holds keyword inputs whose names this function uses itself.
    """
    device, named = MetaDevice(inputs_are_invented=False), {**(kwargs or {}), **keyword_inputs}
    return _explain(device, model, inputs, named, no_grad, autocast, optimizer, loss, capacity, batch_dim, advice)


def explain_target(build: Callable[[], nn.Module], calls: Sequence[Sequence[Input]], **options: Any) -> dict[str, Any]:
    """The same for a factory and parsed `--input` specs, so that not even the model is made in real memory."""
    if len(calls) > 1:
        raise MemwatchError("explain takes one shape for each --input; ranges are for `memwatch sweep`")
    device = MetaDevice(inputs_are_invented=True)
    with failures_explained(), device.building():
        model, (args, kwargs) = build(), make_arguments(calls[0], "meta")
    return _explain(device, model, tuple(args), kwargs, **options)


def _explain(
    device: MetaDevice,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    no_grad: bool = False,
    autocast: Any = None,
    optimizer: Any = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    capacity: int | str | None = None,
    batch_dim: int = 0,
    advice: bool = True,
) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise MemwatchError(f"explain needs a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise MemwatchError("explain cannot follow TorchScript; give it the model before scripting or tracing")
    if not isinstance(batch_dim, int) or batch_dim < 0:
        raise MemwatchError(f"the batch dimension counts from 0, so it cannot be {batch_dim!r}")
    if autocast is not None:
        autocast = _choose("autocast", str(autocast).removeprefix("torch."), _AUTOCAST)
    if not (optimizer is None or callable(optimizer) or isinstance(optimizer, torch.optim.Optimizer)):
        optimizer = _choose("optimizer", str(optimizer), _OPTIMIZERS)
    if capacity is not None:
        capacity = parse_size(str(capacity))
    step = Step(device, unwrapped(model), args, kwargs, not no_grad, autocast, optimizer, loss, batch_dim)
    survey = ActivationSurvey()
    base = account(replace(step, change=survey))
    result = _describe(step, base)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The model has given its warnings once.
        result["advice"] = advise(step, base, survey) if advice else []
        if capacity is not None:
            _fit(step, base, capacity, result)
    return result


def _choose(option: str, name: str, choices: Mapping[str, Any]) -> Any:
    if name.lower() not in choices:
        raise MemwatchError(f"unknown {option} {name[:40]!r}; choose from {', '.join(choices)}")
    return choices[name.lower()]


def _fit(step: Step, base: Account, capacity: int, result: dict[str, Any]) -> None:
    result["capacity_bytes"] = capacity
    try:
        if not base.batch:
            raise MemwatchError(f"no input has a dimension {step.batch_dim}")
        result["largest_batch"], result["largest_batch_peak_bytes"] = largest_batch(
            lambda batch: account(replace(step, batch=batch)).step_peak_bytes,
            base.batch,
            base.step_peak_bytes,
            capacity,
        )
    except MemwatchError as error:
        result["notes"].append(f"The largest batch is unknown, because the batch could not be changed: {error}")


def _describe(step: Step, base: Account) -> dict[str, Any]:
    ledger, peak = base.ledger, base.highest()
    after_forward, at_peak = ledger.held(base.after_forward, "category"), ledger.held(peak, "category")
    after_forward["allocator_rounding"] = base.levels[base.after_forward] - after_forward.total()
    at_peak["allocator_rounding"] = base.levels[peak] - at_peak.total()
    return {
        "model": type(step.model).__name__,
        "inputs": base.inputs,
        "batch": base.batch,
        "no_grad": not step.grad,
        "autocast": step.autocast and _dtype_name(step.autocast),
        "parameter_bytes": sum(base.parameter_bytes.values()),
        "after_forward_bytes": base.levels[base.after_forward],
        "peak_bytes": base.levels[base.highest("forward", "backward")],
        "step_peak_bytes": base.step_peak_bytes,
        "phase_peak_bytes": {phase: base.levels[moment] for phase, moment in base.peaks.items()},
        "peak_at": ledger.moments[peak]._asdict(),
        "categories": {
            name: {"after_forward_bytes": after_forward[name], "at_peak_bytes": at_peak[name]}
            for name in (*CATEGORIES, "allocator_rounding")
        },
        "layers": _layers(base),
        "capacity_bytes": None,
        "largest_batch": None,
        "largest_batch_peak_bytes": None,
        "notes": _notes(step, base),
    }


def _layers(base: Account) -> list[dict[str, Any]]:
    after_forward, at_peak = (base.ledger.held(moment, "layer") for moment in (base.after_forward, base.highest()))
    rows = []
    for name, layer in base.ledger.layers.items():
        saved: list[dict[str, Any]] = [
            {"shape": each.shape, "dtype": _dtype_name(each.dtype), "bytes": each.block.size}
            for each in layer.saved
            if each.block.category in ("activations", "inputs") and each.block.died >= base.after_forward
        ]
        rows.append(
            {
                "name": name,
                "type": layer.type,
                "calls": layer.calls,
                "outputs": layer.outputs,
                "parameter_bytes": base.parameter_bytes[name],
                "after_forward_bytes": after_forward[name],
                "at_peak_bytes": at_peak[name],
                "saved_bytes": sum(each["bytes"] for each in saved),
                "saved": saved,
            }
        )
    return rows


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _notes(step: Step, base: Account) -> list[str]:
    notes = [_UNKNOWN]
    if step.grad and "backward" not in base.peaks:
        notes.append("No output needs a gradient, so there is no backward pass.")
    elif step.grad and step.optimizer is None:
        notes.append("No optimizer was given, so its state is not counted.")
    if step.grad and not step.model.training:
        notes.append("The model is in eval mode, so dropout keeps no masks. Call train() on it to explain training.")
    if any(isinstance(module, nn.RNNBase) for module in step.model.modules()):
        notes.append("Recurrent layers are counted as plain operators. cuDNN's kernels keep a different amount.")
    if place := step.device.input_read_at:
        notes.append(
            f"The model reads its inputs' values at {os.path.basename(place[0])}:{place[1]}. "
            "Other values, such as a padded batch, may need other amounts."
        )
    return notes
