import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import write_script

from memwatch.errors import MemwatchError
from memwatch.planning.targets import Input, load_factory, make_arguments, parse_inputs


def shapes(*specs):
    return [[each.shape for each in call] for call in parse_inputs(specs)]


def test_a_spec_gives_a_name_a_shape_and_a_dtype():
    assert parse_inputs(["96X3x8", "ids=2x5:LONG"]) == [
        [Input((96, 3, 8), torch.float32, None), Input((2, 5), torch.int64, "ids")]
    ]


def test_ranges_include_their_end_and_are_crossed():
    assert shapes("1..2x8..24/16") == [[(1, 8)], [(1, 24)], [(2, 8)], [(2, 24)]]
    assert len(shapes("1..3x1..3")) == 9


def test_the_same_range_in_two_inputs_moves_together():
    assert shapes("1..2x7", "mask=1..2x9") == [[(1, 7), (1, 9)], [(2, 7), (2, 9)]]


def test_arguments_are_valid_indices_and_masks_that_hide_nothing():
    specs = ["2:int64", "attention_mask=2:int64", "src_key_padding_mask=2:bool"]
    args, kwargs = make_arguments(parse_inputs(specs)[0], "cpu")
    assert [each.tolist() for each in args] == [[0, 0]]
    assert {name: each.tolist() for name, each in kwargs.items()} == {
        "attention_mask": [1, 1],
        "src_key_padding_mask": [False, False],
    }


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([], "--input is needed"),
        ([""], "SIZExSIZE"),
        (["3,224"], "'3,224' is not a size"),
        (["3x"], "'' is not a size"),
        (["0x3"], "start at 1"),
        (["8..2"], "goes upward"),
        (["1..8/0"], "start at 1"),
        (["3:float99"], "unknown dtype"),
        (["a=1", "a=2"], "names a twice"),
        (["1x" * 100_000 + "1"], "more than 8 dimensions"),
        (["99999999x99999999"], "elements"),
        (["1..999999999"], "limit of 4,096"),
    ],
)
def test_bad_specs_name_their_fault(specs, cause):
    with pytest.raises(MemwatchError, match=cause):
        parse_inputs(specs)


@given(st.text("0123456789x./:=aint\n ", max_size=14))
def test_any_text_gives_shapes_or_one_line(spec):
    try:
        assert all(size >= 1 for call in shapes(spec) for size in call[0])
    except MemwatchError as error:
        assert "\n" not in str(error)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = """
        import argparse, torch
        argparse.ArgumentParser().parse_args()
        made = torch.nn.Linear(2, 3)
        def build(): return made
        def broken(): return 1 / 0
        def other(): return 5
    """
    write_script(tmp_path, source, "my_nets.py")
    write_script(tmp_path, "import no_such_library", "my_broken.py")
    yield tmp_path
    sys.modules.pop("my_nets", None)


@pytest.mark.parametrize("target", ["my_nets:build", "my_nets.py:build", "{}/my_nets.py:build", "my_nets:made"])
def test_factories_are_found_by_module_or_path(folder, target):
    assert load_factory(target.format(folder))().out_features == 3


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("my_nets", "is not MODULE:FACTORY"),
        ("absent.py:build", "there is no file absent.py"),
        ("absent:build", "No module named 'absent'"),
        ("my_broken:build", r"no_such_library.*my_broken.py:1"),
        ("my_nets:biuld", "has nothing named biuld"),
        ("my_nets:broken", r"ZeroDivisionError.*my_nets.py:5"),
        ("my_nets:other", "not int"),
    ],
)
def test_bad_targets_name_their_fault(folder, target, cause):
    with pytest.raises(MemwatchError, match=cause):
        load_factory(target)()


def test_a_file_is_not_mistaken_for_a_loaded_module_of_its_name(folder):
    write_script(folder, "from torch.nn import Identity as build", "random.py")
    with pytest.raises(MemwatchError, match="rename"):
        load_factory("random.py:build")
