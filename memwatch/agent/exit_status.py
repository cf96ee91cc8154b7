"""Hears of `sys.exit`: an exit handler cannot see the status, and frameworks turn a fatal error into `sys.exit(1)`."""

import copyreg
import pkgutil
import sys
from collections.abc import Callable
from functools import update_wrapper
from types import BuiltinFunctionType
from typing import Any, NoReturn

from memwatch.torch_private.modules import hide_from_dynamo


class _Exit:
    """Stands in for `sys.exit`. Like a built-in, and unlike a function, it does not bind, and it pickles by name."""

    def __init__(self, on_exit: Callable[[object], None]) -> None:
        self.original, self.on_exit = sys.exit, on_exit
        update_wrapper(self, sys.exit, updated=())

    def __call__(self, status: Any = None, /) -> NoReturn:
        self.on_exit(status)
        self.original(status)

    def __reduce__(self) -> str:
        return "exit"

    def __repr__(self) -> str:
        return repr(self.original)


def report_exits(on_exit: Callable[[object], None]) -> Callable[[], None]:
    """Has `on_exit(status)` called. Returns the undo."""
    hide_from_dynamo(_Exit.__call__)
    sys.exit = ours = _Exit(on_exit)

    def reduce_builtin(function: Any) -> Any:
        """The job may hold the original (`from sys import exit`), which cannot be pickled by name any more."""
        return (pkgutil.resolve_name, ("sys:exit",)) if function is ours.original else function.__reduce__()

    reducer = copyreg.dispatch_table.setdefault(BuiltinFunctionType, reduce_builtin)

    def undo() -> None:
        ours.on_exit = lambda status: None  # for whoever has kept or wrapped it since
        if sys.exit is ours:
            sys.exit = ours.original
            if reducer is reduce_builtin:
                copyreg.dispatch_table.pop(BuiltinFunctionType, None)

    return undo
