"""Every scenario must come out the same with memwatch as without, in each situation and by each launch."""

import itertools
import os

import pytest
import torch
from jobs import needs_cudasim

from harness.scenario import scenarios_of
from harness.stage import REAL_GPU, Stage

pytestmark = pytest.mark.slow
GROUPS = ("cpu", "trainers", "cuda")
LAUNCHES = ("run", "start")


def combinations(scenario):
    """Each situation and each launch comes at least once. HARNESS_FULL=1 runs every pair of them."""
    if os.environ.get("HARNESS_FULL") == "1" or len(scenario.situations) == 1:
        return itertools.product(scenario.situations, LAUNCHES)
    return zip(scenario.situations, itertools.cycle(LAUNCHES[:: (-1) ** len(scenario.name)]))


def cases():
    for group in GROUPS:
        marks = [needs_cudasim] if group == "cuda" and not REAL_GPU else []
        for each in scenarios_of(group).values():
            for situation, launch in combinations(each):
                name = f"{group}-{each.name}-{situation}-{launch}"
                yield pytest.param(group, each, situation, launch, marks=marks, id=name)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    stages = {group: Stage(group, tmp_path_factory.mktemp(group)) for group in GROUPS}
    yield stages
    for stage in stages.values():
        stage.close()


@pytest.mark.parametrize(("group", "scenario", "situation", "launch"), list(cases()))
def test_unnoticed(stages, group, scenario, situation, launch):
    if missing := scenario.missing():
        pytest.skip(f"needs {', '.join(missing)}")
    if REAL_GPU and scenario.gpus > max(1, torch.cuda.device_count()):
        pytest.skip(f"needs {scenario.gpus} GPUs")
    if REAL_GPU and scenario.simulated:
        pytest.skip("needs cudasim")
    if faults := stages[group].faults(scenario, situation, launch):
        pytest.fail("\n".join(f"[{channel}]\n{text}" for channel, text in faults.items()), pytrace=False)
