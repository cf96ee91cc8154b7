import io
import json
import os
import signal

import pytest
import torch
from jobs import CASES, needs_cudasim, run, write_script
from rich.console import Console

from memwatch.errors import MemwatchError
from memwatch.planning.sweep import sweep
from memwatch.planning.sweep_cliffs import find_cliffs
from memwatch.planning.sweep_text import render_sweep
from memwatch.wording import MIB

pytestmark = pytest.mark.slow

NET = """
from torch import nn

def layer():
    print("chatter")
    return nn.Conv2d(512, 512, 3, stride=(2, 1), padding=1)
"""


def text_of(result):
    console = Console(file=io.StringIO(), width=120)
    console.print(render_sweep(result))
    return " ".join(console.file.getvalue().split())


def sweep_on_gpu(folder, engines, *options):
    write_script(folder, NET, "net.py")
    command = ["memwatch", "sweep", "net:layer", "--json", *options]
    return json.loads(run(command, sim=["--capacity-mib", 4096, "--engines", engines], cwd=folder).stdout)


@needs_cudasim
def test_the_scripted_cliff_is_marked_alone_and_each_remedy_is_measured(tmp_path):
    scripted = (CASES / "cuda/line_reader.engines").read_text().replace("1960837120", "1960837120 0.9 FFT")
    result = sweep_on_gpu(tmp_path, write_script(tmp_path, scripted, "engines"), "--input", "1..32x512x2x64")
    (cliff,) = [shape for shape in result["shapes"] if shape["cliff"]]
    assert (len(result["shapes"]), cliff["inputs"]) == (32, [[15, 512, 2, 64]])
    assert (round(cliff["peak_bytes"] / MIB), cliff["convolution"]["engine"]) == (1885, 5)
    assert {remedy["change"]: remedy["removes_cliff"] for remedy in cliff["remedies"]} == {
        "neighbour": True,
        "channels_last": False,
        "deterministic": False,
        "benchmark": True,
        "workspace_cap": False,
        "memory_ceiling": True,
    }
    # A sample takes half a MiB with its output and that one's gradient, and the context takes 500.
    assert 7000 < result["largest_batch"]["batch"] < (4096 - 500) * 2
    assert "cuDNN engine 5 (FFT) took a 1,870 MiB workspace" in text_of(result)
    assert "cudnn.benchmark = True 35 MiB removes the cliff, after a search of 1,885 MiB" in text_of(result)


@needs_cudasim
def test_an_oom_on_the_gpu_is_a_result(tmp_path):
    result = sweep_on_gpu(tmp_path, os.devnull, "--input", "4000..16000/4000x512x2x64", "--no-grad")
    assert [(shape["oom"], shape["cliff"]) for shape in result["shapes"]] == [(False, False)] * 2 + [(True, False)] * 2
    assert 9400 < result["largest_batch"]["batch"] < (4096 - 500) * 8 / 3
    assert "12000x512x2x64 out of memory" in text_of(result)


def test_the_cpus_real_cliff_is_found():
    result = sweep(lambda: torch.nn.Conv3d(8, 8, 3, padding=1), "1x8x39..42x64x64", device="cpu", remedies=False)
    assert [(shape["cliff"], shape["convolution"]["backend"]) for shape in result["shapes"]] == (
        [(True, "slow3d")] * 2 + [(False, "mkldnn")] * 2
    )
    assert result["shapes"][0]["neighbour"] == [[1, 8, 41, 64, 64]]
    assert result["largest_batch"]["measured"] is False


def test_a_killed_or_refused_shape_does_not_end_the_sweep():
    class Fragile(torch.nn.Linear):
        def forward(self, x):
            if len(x) == 1:
                raise ValueError("[red]too few")
            if len(x) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"logits": [super().forward(x)]}

    model = Fragile(4, 4)
    result = sweep(model, "1..4x4", device="cpu", remedies=False)
    outcomes = [(shape["peak_bytes"] is not None, shape["oom"], shape["cliff"]) for shape in result["shapes"]]
    assert outcomes == [(False, False, False), (True, False, False), (False, True, True), (True, False, False)]
    assert "1x4 failed ValueError: [red]too few" in text_of(result)
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("target", "spec", "device", "message"),
    [
        ("net:layer", "9..1x4", "cpu", "a range goes upward"),
        ("net:layer", (1, 4), "cpu", "as a string"),
        ("net:layer", "1x4", "tpu", "must be cpu, cuda or cuda:N"),
        ("net:layer", "1x4", "cuda:99", "there is no device cuda:99"),
        (list, "1x4", "cpu", "must return a torch.nn.Module, not list"),
        ("absent_module:layer", "1x4", "cpu", "cannot import absent_module"),
        (torch.nn.Linear(3, 3), "1..2x4", "cpu", "no shape ran; 1x4: RuntimeError: mat1 and mat2"),
    ],
)
def test_bad_input_gets_one_line(target, spec, device, message):
    with pytest.raises(MemwatchError, match=message) as refusal:
        sweep(target, spec, device=device)
    assert "\n" not in str(refusal.value)


def cliffs(cost, *grids):
    shapes = [{"inputs": inputs, "step_bytes": cost(*inputs[0]) * MIB, "oom": False} for inputs in grids]
    return {tuple(grids[index][0]): tuple(grids[other][0]) for index, other in find_cliffs(shapes).items()}


def test_quadratic_growth_is_no_cliff():
    assert not cliffs(lambda batch, length: batch * length**2, *([[b, n]] for b in (1, 8) for n in (1, 8, 64, 512)))


def test_a_run_of_cliffs_is_marked_whole():
    found = cliffs(lambda batch: 900 if 14 <= batch <= 16 else batch, *([[batch]] for batch in range(1, 33)))
    assert found == {(14,): (13,), (15,): (17,), (16,): (17,)}


def test_cliffs_are_found_in_any_dimension_and_with_inputs_that_move_together():
    grid = [[[batch, length], [batch, length]] for batch in (4, 5) for length in range(100, 104)]
    assert cliffs(lambda _, length: 500 if length == 101 else 20, *grid) == {(4, 101): (4, 102), (5, 101): (5, 102)}
