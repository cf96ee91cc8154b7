import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import TESTS

from memwatch.probes.cudnn_log import Execution, parse_execution

SAMPLES = {name: (TESTS / f"cudasim/samples/execute_{name}.txt").read_text() for name in ("fwd", "dgrad", "wgrad")}
PARSED = {
    "fwd": Execution("FORWARD", 41, ["TENSOR_CORE"]),
    "dgrad": Execution("BACKWARD_DATA", 34, ["TENSOR_CORE"]),
    "wgrad": Execution("BACKWARD_FILTER", 48, ["TENSOR_CORE"]),
}
NOTE = "CUDNN_NUMERICAL_NOTE_TENSOR_CORE: type=bool; val=true;"


@pytest.mark.parametrize("name", SAMPLES)
def test_reads_the_real_librarys_messages(name):
    assert parse_execution(SAMPLES[name]) == PARSED[name]


def test_keeps_only_the_notes_that_hold():
    notes = [NOTE.replace("TENSOR_CORE", "WINOGRAD_TILE_4x4"), NOTE.replace("true", "false")]
    assert parse_execution(SAMPLES["fwd"].replace(NOTE, "\n".join(notes))).notes == ["WINOGRAD_TILE_4x4"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("engine_id", "engineIndex"),
        ("val=41;", "val=;"),
        ("val=41;", "val=-41;"),
        ("val=41;", "val=0x29;"),
        ("val=41;", f"val={'4' * 5000};"),
        ("OPERATION_CONVOLUTION_FORWARD", "OPERATION_MATMUL"),
    ],
    ids=range(6),
)
def test_mangled_text_names_no_engine(old, new):
    assert parse_execution(SAMPLES["fwd"].replace(old, new)) is None


def test_a_message_cut_anywhere_never_gives_a_wrong_engine():
    text = SAMPLES["fwd"]
    assert {parsed.engine for end in range(len(text)) if (parsed := parse_execution(text[:end]))} == {41}


@given(st.sampled_from(list(SAMPLES)), st.data())
def test_lost_and_foreign_lines_give_the_truth_or_nothing(name, data):
    lines = SAMPLES[name].splitlines()
    for index in data.draw(st.lists(st.integers(0, len(lines) - 1), max_size=40)):
        lines[index] = data.draw(st.text(max_size=30))
    parsed = parse_execution("\n".join(lines))
    assert parsed in (None, PARSED[name], PARSED[name]._replace(notes=[]))
