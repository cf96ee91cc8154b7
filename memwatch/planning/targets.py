"""What `explain` and `sweep` are pointed at: a model's factory and the shapes of its inputs."""

import importlib
import itertools
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from memwatch.errors import MemwatchError
from memwatch.user_code import user_lines

MOST_INPUTS = 32
MOST_DIMENSIONS = 8
MOST_ELEMENTS = 1 << 48
MOST_SHAPES = 4096

_SPEC = re.compile(r"(?:(?P<name>[A-Za-z_]\w*)=)?(?P<sizes>[^:=]+)(?::(?P<dtype>\w+))?", re.ASCII)
_SIZES = re.compile(r"(\d{1,15})(?:\.\.(\d{1,15})(?:/(\d{1,15}))?)?", re.ASCII)
_SYNTAX = "write [NAME=]SIZExSIZE...[:DTYPE], as in 96x3x256x256 or input_ids=8x512:int64"
_DTYPE_NAMES = "float32 float16 bfloat16 float64 complex64 int64 int32 int16 int8 uint8 bool float half double long int"
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Input:
    """One tensor argument of a model. It is passed by keyword if it has a name."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    name: str | None

    def tensor(self, device: torch.device | str) -> torch.Tensor:
        """Zeros are a valid index into any table, and masks get ones so that they hide nothing. No RNG is drawn on."""
        is_mask = self.name is not None and "mask" in self.name and "padding" not in self.name
        return torch.full(self.shape, int(is_mask), dtype=self.dtype, device=device)


def parse_inputs(specs: Sequence[str]) -> list[list[Input]]:
    """The model calls that `--input` specs describe, the last range changing fastest.

    A size is `N`, `FIRST..LAST` or `FIRST..LAST/STRIDE`. Inputs that have the same range in the same dimension move
    together, as token ids and their mask must. Other ranges are crossed.
    """
    if not 1 <= len(specs) <= MOST_INPUTS:
        raise MemwatchError(f"--input is needed 1 to {MOST_INPUTS} times, not {len(specs)}: {_SYNTAX}")
    parsed = [_parse_spec(spec) for spec in specs]
    names = [name for _, _, name in parsed if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MemwatchError(f"--input names {repeated[0]} twice")
    axes = list(dict.fromkeys(axis for sizes, _, _ in parsed for axis in enumerate(sizes)))
    if (count := math.prod(len(sizes) for _, sizes in axes)) > MOST_SHAPES:
        raise MemwatchError(
            f"--input gives {count:,} shapes, over the limit of {MOST_SHAPES:,}: use a stride (8..64/8)"
        )
    choices = (dict(zip(axes, values, strict=True)) for values in itertools.product(*(sizes for _, sizes in axes)))
    return [
        [Input(tuple(chosen[axis] for axis in enumerate(sizes)), dtype, name) for sizes, dtype, name in parsed]
        for chosen in choices
    ]


def make_arguments(inputs: Sequence[Input], device: torch.device | str) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments of one model call."""
    return (
        [each.tensor(device) for each in inputs if not each.name],
        {each.name: each.tensor(device) for each in inputs if each.name},
    )


def _parse_spec(spec: str) -> tuple[list[range], torch.dtype, str | None]:
    def refuse(cause: str) -> MemwatchError:
        return MemwatchError(f"--input {spec[:80]!r}: {cause}")

    if not (parts := _SPEC.fullmatch(spec.strip())):
        raise refuse(_SYNTAX)
    if (dtype := _DTYPES.get((parts["dtype"] or "float32").lower())) is None:
        raise refuse(f"unknown dtype; choose from {', '.join(_DTYPES)}")
    words = parts["sizes"].lower().split("x", MOST_DIMENSIONS)
    if len(words) > MOST_DIMENSIONS:
        raise refuse(f"more than {MOST_DIMENSIONS} dimensions")
    sizes = []
    for word in words:
        if not (numbers := _SIZES.fullmatch(word)):
            raise refuse(f"{word[:20]!r} is not a size; {_SYNTAX}")
        first, last, stride = int(numbers[1]), int(numbers[2] or numbers[1]), int(numbers[3] or 1)
        if not 1 <= first <= last or stride < 1:
            raise refuse("sizes and strides start at 1, and a range goes upward")
        sizes.append(range(first, last + 1, stride))
    if math.prod(each[-1] for each in sizes) > MOST_ELEMENTS:
        raise refuse(f"more than {MOST_ELEMENTS:,} elements")
    return sizes, dtype, parts["name"]


def load_factory(target: str) -> Callable[[], torch.nn.Module]:
    """Imports `MODULE:FACTORY` or `path/to/file.py:FACTORY`, and returns a function that builds the model.

    FACTORY is a function or class that needs no arguments, or a model that the module has already made.
    """
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise MemwatchError(f"{target[:80]!r} is not MODULE:FACTORY, as in torchvision.models:resnet50 or net.py:build")
    folder = os.getcwd()
    if source.endswith(".py") or os.sep in source:
        if not os.path.isfile(source):
            raise MemwatchError(f"there is no file {source}")
        path = os.path.abspath(source)
        folder, source = os.path.split(path.removesuffix(".py"))
        if source in sys.modules and getattr(sys.modules[source], "__file__", None) != path:
            raise MemwatchError(f"another module named {source} is already imported; rename {path}")
    sys.path.insert(0, folder)
    # A training script may parse its options as it is imported, and must not see ours.
    argv, sys.argv = sys.argv, [source]
    try:
        module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise MemwatchError(f"cannot import {source}: {describe_failure(error)}") from error
    finally:
        sys.argv = argv
    try:
        factory: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise MemwatchError(f"{getattr(module, '__file__', None) or source} has nothing named {name}") from None

    def build() -> torch.nn.Module:
        try:
            model = factory if isinstance(factory, torch.nn.Module) else factory()
        except Exception as error:
            raise MemwatchError(f"{name}() failed: {describe_failure(error)}") from error
        if not isinstance(model, torch.nn.Module):
            raise MemwatchError(f"{name}() must return a torch.nn.Module, not {type(model).__name__}")
        return model

    return build


def describe_failure(error: BaseException) -> str:
    """An exception from the user's code in one line, with the place in that code."""
    message = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {message}{failure_place(error)}"


def failure_place(error: BaseException) -> str:
    """` at FILE:LINE (code)` for the innermost frame in the user's code, or nothing if there is none."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if not (lines := user_lines(places[::-1])):
        return ""
    return f" at {lines[0]['file']}:{lines[0]['line']}" + (f" ({lines[0]['code']})" if lines[0]["code"] else "")
