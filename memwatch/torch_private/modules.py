"""Sees the outermost call of every model, without hooks that would be pickled or make Dynamo recompile."""

import sys
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, wraps
from itertools import islice
from threading import get_ident
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from memwatch.recording.model import Inputs
from memwatch.torch_private.tensors import local_tensor

MOST_INPUTS = 32
_MOST_ARGUMENTS_VISITED = 512

_C: Any = torch._C
_COMPILER = vars(torch.compiler)
_graph_task = _C._current_graph_task_id
_jit_tracing = _C._is_tracing
_function_mode_is_on = _C._is_torch_function_mode_enabled


def hide_from_dynamo(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Keeps `torch.compile` from compiling our code when a graph break runs it inside a compiled region."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees_too else usual))


def shortcomings() -> list[str]:
    if hasattr(_C._dynamo.eval_frame, "set_code_exec_strategy"):
        return []
    return ["this torch cannot hide memwatch from torch.compile, which may compile more often"]


def compiled_frames() -> int:
    """Rises whenever Dynamo compiles."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("frames", {}).get("total", 0))


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def submodules(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Like `named_modules`, which a user's class may override. The wrapper of torch.compile adds nothing to a path."""
    seen, waiting = {id(module)}, deque([(path, module)])
    while waiting:
        path, module = waiting.popleft()
        yield path, module
        for name, child in list(vars(module).get("_modules", {}).items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append((path if name == "_orig_mod" else f"{path}.{name}".lstrip("."), child))


def own_parameters(model: Module) -> Iterator[Tensor]:
    """Like `parameters`, and as `submodules` is to `named_modules`."""
    for _, module in submodules(model):
        yield from (value for _, value in vars(module).get("_parameters", {}).items() if value is not None)


def living(models: dict[int, weakref.ref[Module]]) -> list[Module]:
    return [model for reference in list(models.values()) if (model := reference()) is not None]


class Listener(Protocol):
    """One outermost call at a time is measured. Those that other threads make meanwhile run beside it."""

    def model_called(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> None: ...
    def model_returned(self, error: BaseException | None, /) -> None: ...
    def called_beside(self) -> None: ...
    def returned_beside(self, error: BaseException | None, /) -> None: ...


class ModelCalls:
    """Wraps `Module.__call__`. A model is a module with parameters, so losses, metrics and transforms are not."""

    def __init__(self, listener: Listener, on_fault: Callable[[Exception], None]) -> None:
        self.tell(listener)
        self.models: dict[int, weakref.ref[Module]] = {}
        self._parts: set[int] = set()
        models, original = self.models, Module.__call__
        # Doing what torch's own `__call__` does, in its place, spares every module a second frame.
        direct = original is getattr(Module, "_wrapped_call_impl", None) and hasattr(Module, "_compiled_call_impl")
        measured = 0  # the thread whose call is being measured
        beside: set[int] = set()  # the other threads that are inside a model
        stopped = False

        @wraps(original)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal measured
            # First, so that Dynamo sees none of our state and puts no guard on it.
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            plain = direct and module._compiled_call_impl is None
            if (
                (thread := get_ident()) == measured
                or (beside and thread in beside)
                or stopped
                or (id(module) not in models and not self._add_if_model(module, bool(measured or beside)))
                or _graph_task() != -1  # a checkpoint's recomputation
                or _COMPILER.get("_is_compiling_flag")  # `is_compiling()` without its two calls
                or _jit_tracing()
            ):
                return module._call_impl(*args, **kwargs) if plain else original(module, *args, **kwargs)
            # Nothing is called between the test and the store, so the GIL stays. A lock costs microseconds a step.
            measured, raised = measured or thread, None
            try:
                try:
                    if measured == thread:
                        self._listener.model_called(module, args, kwargs)
                    else:
                        beside.add(thread)
                        self._listener.called_beside()
                except Exception as fault:
                    on_fault(fault)
                return module._call_impl(*args, **kwargs) if plain else original(module, *args, **kwargs)
            except BaseException as error:
                raised = error
                raise
            finally:
                try:
                    if measured == thread:
                        self._listener.model_returned(raised)
                    else:
                        beside.discard(thread)
                        self._listener.returned_beside(raised)
                except Exception as fault:
                    on_fault(fault)
                finally:
                    raised = None  # an error kept in its own traceback's frame would be a cycle
                    if measured == thread:
                        measured = 0

        def remove() -> None:
            nonlocal stopped
            stopped = True  # for whoever has wrapped or kept our wrapper since
            if Module.__call__ is call:
                Module.__call__ = original  # type: ignore[method-assign]

        hide_from_dynamo(call, callees_too=False)
        for ours in (self._add_if_model, on_fault):
            hide_from_dynamo(ours)
        self.remove = remove
        Module.__call__ = call  # type: ignore[method-assign]

    def tell(self, listener: Listener) -> None:
        for hook in (listener.model_called, listener.model_returned, listener.called_beside, listener.returned_beside):
            hide_from_dynamo(hook)
        self._listener = listener

    def _add_if_model(self, module: Module, during_a_call: bool) -> bool:
        attributes = vars(module)
        # DataParallel's replicas run on threads of their own, inside the outer call.
        if not (attributes.get("_parameters") or attributes.get("_modules")) or attributes.get("_is_replica"):
            return False
        try:
            first = next(own_parameters(module), None)
            if first is None or _is_abstract(first) or (during_a_call and self._is_part(module)):
                return False
        except Exception:  # a module that keeps its parts in some way of its own
            return False
        models, key = self.models, id(module)
        models[key] = weakref.ref(module, lambda _: models.pop(key, None))
        return True

    def _is_part(self, module: Module) -> bool:
        """A model may run its branches on threads."""
        if id(module) not in self._parts:
            self._parts = {id(part) for model in living(self.models) for _, part in submodules(model)}
        return id(module) in self._parts and id(module) not in self.models


def _is_abstract(parameter: Tensor) -> bool:
    """Whether shapes alone are being traced, as `explain` does."""
    return _C._len_torch_dispatch_stack() > 0 and bool(local_tensor(parameter).is_meta)


def input_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """The shapes of the tensors among the arguments, nested ones included. Runs none of the user's code."""
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor and not (_function_mode_is_on() or args[0].is_nested):
        return (args[0].shape,)
    found: list[tuple[int, ...]] = []
    waiting = [*args, *kwargs.values()][::-1]
    with _C.DisableTorchFunction():
        for _ in range(_MOST_ARGUMENTS_VISITED):
            if not waiting or len(found) == MOST_INPUTS:
                break
            value = waiting.pop()
            if issubclass(type(value), Tensor):
                if not value.is_nested:  # whose sizes are not plain numbers
                    found.append(value.shape)
            elif members := _members_of(type(value)):  # type: ignore[arg-type]
                waiting += [*islice(members(value), MOST_INPUTS)][::-1]
    return tuple(found)


@lru_cache(maxsize=256)
def _members_of(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    for container, members in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
        if issubclass(kind, container):
            return members
    # Batch classes (graphs, detections) are known by their `to`; configs and trainers are left alone.
    is_batch = any(name in vars(base) for base in kind.__mro__ for name in ("to", "__dataclass_fields__"))
    if (
        kind.__dictoffset__
        and not issubclass(kind, Module)
        and (is_batch or issubclass(kind, UserDict | SimpleNamespace))
    ):
        return lambda value: object.__getattribute__(value, "__dict__").values()
    return None
