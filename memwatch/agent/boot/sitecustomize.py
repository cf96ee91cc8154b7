"""`memwatch run` puts this folder on PYTHONPATH, so that every Python of the job starts memwatch once it has torch.

It may run in another environment than memwatch's own, and in any Python 3.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


def _start() -> None:
    try:
        if "memwatch" not in sys.modules and importlib.util.find_spec("memwatch") is None:
            _load("memwatch", importlib.machinery.PathFinder.find_spec("memwatch", [os.path.dirname(_PACKAGE)]))
        importlib.import_module("memwatch.agent.session").start({}, asked_by_job=False)
    except Exception as error:
        sys.stderr.write("memwatch: off in this process, and the job goes on (" + repr(error) + ")\n")


def _load(name: str, spec: Any) -> None:
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _AfterTorch:
    """Stays in place until torch has really been imported: libraries also ask for its spec just to see if it exists."""

    finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self.finding:
            return None
        self.finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            loader = spec.loader

            def import_and_start(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                # A new list, because an import further up the stack may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                _start()

            loader.exec_module = import_and_start  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterTorch())
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
# The environment's own sitecustomize, which this one hides.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None:
    _load("sitecustomize", _hidden)
