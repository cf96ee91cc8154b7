"""What a scenario is, and how scenarios are found."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

SETTLED, NEW_SHAPE, DIAGNOSIS = SITUATIONS = ("settled", "new_shape", "diagnosis")

# The modules of a group share a process that has made their imports, and each job is a fork of it.
GROUPS = {
    "cpu": ("inspection", "exporting", "compiling", "modules", "interpreter", "concurrency", "signals", "endings"),
    "trainers": ("trainers",),
    "cuda": ("cuda",),
    "controls": ("controls",),
}


@dataclass(frozen=True)
class Scenario:
    play: Callable
    needs: tuple[str, ...] = ()  # modules, or "module:attribute"
    situations: tuple[str, ...] = SITUATIONS
    exit_status: int = 0
    status: str = "finished"  # of the recording
    goes_on: bool = True  # False if the job ends in the scenario
    costs: str | None = None  # a word from the entry of `degraded` that the docs announce for such a job
    gpus: int = 1
    simulated: bool = False  # only cudasim will do
    device: str | None = None  # of the job's model, if not the group's

    @property
    def name(self):
        return self.play.__name__

    def missing(self):
        return [need for need in self.needs if not _exists(need)]


def scenario(play=None, **options):
    """Marks a function of the job. All that it prints or writes in its folder must be reproducible."""
    return Scenario(play, **options) if play else lambda play: Scenario(play, **options)


def scenarios_of(group):
    modules = [importlib.import_module(f"harness.scenarios.{name}") for name in GROUPS[group]]
    return {each.name: each for module in modules for each in vars(module).values() if isinstance(each, Scenario)}


def _exists(need):
    if importlib.util.find_spec(need.partition(":")[0].partition(".")[0]) is None:
        return False
    if not need.startswith(("torch.", "sys:")):  # importing a trainer takes seconds
        return True
    try:
        pkgutil.resolve_name(need)
    except (ImportError, AttributeError):
        return False
    return True
