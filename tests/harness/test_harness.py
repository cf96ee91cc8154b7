"""The harness can fail, on each of its channels, and its situations are what they claim to be."""

from unittest import mock

import pytest

from harness import stage as staging
from harness.job import FIRST_NEW_BATCH, IMAGE
from harness.scenario import DIAGNOSIS, NEW_SHAPE, SETTLED, scenarios_of

pytestmark = pytest.mark.slow
CONTROLS = scenarios_of("controls")


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = staging.Stage("controls", tmp_path_factory.mktemp("controls"))
    yield stage
    stage.close()


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("the_same", set()),
        ("draws_a_random_number", {"stdout"}),
        ("complains", {"stderr"}),
        ("writes_another_byte", {"files"}),
        ("exits_otherwise", {"exit status"}),
        ("leaves_the_recording_open", {"status"}),
        ("stops_memwatch", {"recording"}),
        ("is_broken", {"scenario"}),
    ],
)
def test_a_difference_is_caught(stage, name, channels):
    assert set(stage.faults(CONTROLS[name], SETTLED, "start")) - {"situation"} == channels


def test_a_deadlock_is_caught(stage):
    with mock.patch.object(staging, "DEADLINE_SECONDS", 0.5):
        assert stage.play(CONTROLS["hangs"], SETTLED, "start").outcome.exit_status == "hung"


def test_a_part_that_is_off_is_caught(stage):
    assert set(stage.faults(CONTROLS["the_same"], SETTLED, "start", {"MEMWATCH_KEEP": "plenty"})) == {"degraded"}


def test_a_situation_that_did_not_hold_is_caught(stage):
    assert set(stage.faults(CONTROLS["the_same"], DIAGNOSIS, "start", {"MEMWATCH_DIAGNOSE": "0"})) == {"situation"}


def test_the_new_shapes_step_is_traced(stage):
    """The shape comes once, and the scenario begins in its step: only a trace of that step can name this line."""
    process = stage.play(CONTROLS["spikes"], NEW_SHAPE, "start").process
    (spike,) = [alert for alert in process["alerts"] if alert["kind"] == "spike"]
    assert spike["inputs"] == [[FIRST_NEW_BATCH, *IMAGE]]
    assert "torch.ones(SPIKE_ELEMENTS)" in spike["lines"][0]["code"]


def test_the_censuses_fall_within_the_scenarios_steps(stage):
    assert "kept" in stage.play(CONTROLS["tells_the_holder"], DIAGNOSIS, "start").outcome.stdout
