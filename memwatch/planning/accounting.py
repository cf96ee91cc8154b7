"""Runs one step of a model's twin and says what the device would hold during it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from memwatch.errors import MemwatchError
from memwatch.planning.autocast import cuda_semantics
from memwatch.planning.ledger import Ledger
from memwatch.planning.meta_device import DependsOnData, MetaDevice
from memwatch.planning.targets import describe_failure, failure_place
from memwatch.planning.twin import Twins

OptimizerFactory = Callable[..., torch.optim.Optimizer]
# Changes the twin before it runs, and may return a context for the run.
Change = Callable[[nn.Module, Ledger], AbstractContextManager[Any] | None]


@dataclass(frozen=True)
class Step:
    device: MetaDevice
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    grad: bool
    autocast: torch.dtype | None
    optimizer: torch.optim.Optimizer | OptimizerFactory | None
    loss: Callable[[Any], torch.Tensor] | None
    batch_dim: int
    batch: int | None = None
    change: Change | None = None
    input_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Account:
    ledger: Ledger
    levels: list[int]
    after_forward: int
    peaks: dict[str, int]
    """The highest moment of each phase that ran."""
    inputs: list[list[int]]
    batch: int | None
    parameter_bytes: Counter[str]
    """By layer, without the allocator's rounding."""

    def highest(self, *phases: str) -> int:
        moments = [moment for phase, moment in self.peaks.items() if phase in phases or not phases]
        return max(moments, key=self.levels.__getitem__)

    @property
    def step_peak_bytes(self) -> int:
        return self.levels[self.highest()]

    def tensor_peak_bytes(self, *phases: str) -> int:
        """Without the allocator's rounding, which any change moves a little one way or the other."""
        levels = zip(self.ledger.levels(with_rounding=False), self.ledger.moments, strict=True)
        return max(level for level, moment in levels if moment.phase in (phases or self.peaks))


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except MemwatchError:
        raise
    except DependsOnData as error:
        raise MemwatchError(
            f"the model depends on data values{failure_place(error)}, and explain has only shapes; "
            "measure it on a device with `memwatch sweep`"
        ) from None
    except Exception as error:
        raise MemwatchError(f"the model failed on these inputs: {describe_failure(error)}") from error


def account(step: Step) -> Account:
    ledger, twins, batch = Ledger(), Twins(step.device.values), _Batch(step)
    stand_ins: dict[int, torch.Tensor] = {}
    with (
        failures_explained(),
        torch.inference_mode(False),
        torch.set_grad_enabled(step.grad),
        step.device.running(ledger.observe, stand_ins),
    ):
        model = twins.model(step.model)
        (args, kwargs), inputs = twins.inputs([step.args, dict(step.kwargs)], batch.resize)
        stand_ins.update(twins.of_tensors)
        context = step.change(model, ledger) if step.change else None
        ledger.watch(model)
        with cuda_semantics(), context or nullcontext():
            autocast = partial(torch.autocast, "cpu", step.autocast, enabled=step.autocast is not None)
            ledger.phase = "forward"
            with autocast(), torch.autograd.graph.saved_tensors_hooks(ledger.pack, ledger.unpack):
                output = model(*args, **kwargs)
            after_forward = ledger.mark()
            ledger.phase = "backward"
            if step.grad:
                with autocast():
                    loss = step.loss(output) if step.loss else _default_loss(output)
                if loss is not None:
                    torch.autograd.backward(loss)
        ledger.phase = "optimizer"
        ledger.label(inputs, "inputs")
        for name, module in reversed(list(model.named_modules())):  # A tied weight goes to its first owner.
            parameters = list(module.parameters(recurse=False))
            ledger.label(parameters, "parameters", name)
            ledger.label([each.grad for each in parameters], "gradients", name)
            ledger.label(module.buffers(recurse=False), "buffers", name)
        if step.optimizer is not None and any(each.grad is not None for each in model.parameters()):
            _step_optimizer(step.optimizer, model, twins, ledger)
        ledger.close()
    levels, peaks = ledger.levels(with_rounding=True), dict[str, int]()
    for index, moment in enumerate(ledger.moments):
        if moment.phase != "setup" and levels[index] > levels[peaks.setdefault(moment.phase, index)]:
            peaks[moment.phase] = index
    parameter_bytes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        parameter_bytes[name.rpartition(".")[0]] += parameter.nbytes
    shapes = [list(each.shape) for each in inputs]
    return Account(ledger, levels, after_forward, peaks, shapes, batch.given, parameter_bytes)


class _Batch:
    """The first input that has the batch dimension sets the batch, and all that agree with it are resized."""

    def __init__(self, step: Step) -> None:
        self.given: int | None = None
        self._step = step

    def resize(self, tensor: torch.Tensor) -> torch.Tensor:
        dim, wanted = self._step.batch_dim, self._step.batch
        if self._step.input_dtype and tensor.is_floating_point():
            tensor = tensor.to(self._step.input_dtype)
        if tensor.dim() > dim:
            self.given = self.given or tensor.size(dim)
            if wanted and tensor.size(dim) == self.given:
                return tensor.index_select(dim, torch.arange(wanted, device="meta") % self.given)
        return tensor


def _default_loss(output: Any) -> torch.Tensor | None:
    """The model's own loss if it returns one, as Hugging Face models do when given labels; else the outputs' sum."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    sums = [tensor.sum() for tensor in _outputs(output if own is None else own) if tensor.requires_grad]
    return sum(sums[1:], sums[0]).real if sums else None


def _outputs(output: Any) -> list[torch.Tensor]:
    if isinstance(output, Mapping) or is_dataclass(output):
        output = list((output if isinstance(output, Mapping) else vars(output)).values())
    if isinstance(output, list | tuple):
        return [tensor for each in output for tensor in _outputs(each)]
    return [output] if isinstance(output, torch.Tensor) else []


def _step_optimizer(
    given: torch.optim.Optimizer | OptimizerFactory, model: nn.Module, twins: Twins, ledger: Ledger
) -> None:
    if isinstance(given, torch.optim.Optimizer):
        optimizer = twins.optimizer(given)
    else:
        optimizer = given([each for each in model.parameters() if each.requires_grad])
    fused = any(group.get("fused") for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None:  # CUDA's default, which takes temporaries for all tensors at once.
            group["foreach"] = True
        group.update({name: False for name in ("fused", "capturable") if group.get(name)})
    if fused:  # The fused kernels need no temporaries, and do not run on the meta device.
        ledger.phase = "setup"
    optimizer.step()
    for parameter, state in optimizer.state.items():
        ledger.label(_outputs(state), "optimizer_state", ledger.block(parameter).layer)
