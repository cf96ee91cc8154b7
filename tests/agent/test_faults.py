"""Whatever goes wrong on our side, the job computes the same and its alerts reach its log."""

import contextlib
import logging
import shutil
import subprocess
import time
from functools import wraps
from pkgutil import resolve_name

import pytest
import torch
from jobs import needs_cudasim, wait_for, watch
from torch import nn

import memwatch
from memwatch.agent import agent
from memwatch.recording import reader
from memwatch.recording.writer import Writer
from memwatch.settings import load_settings

pytestmark = pytest.mark.slow


def train(steps=200, each_step=lambda step: None):
    """A job with a leak and a spike. Returns its weights."""
    torch.manual_seed(0)
    model, kept = nn.Sequential(nn.Conv1d(1, 64, 1), nn.Dropout(), nn.Conv1d(64, 1, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        model(torch.rand(1, 1, 150_000 if step == 30 else 8)).mean().backward()
        optimizer.step()
        kept.append(torch.ones(200_000))
        each_step(step)
        time.sleep(0.002)
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.fixture(scope="module")
def unwatched():
    return train()


def watched(**options):
    with memwatch.start():
        weights = train(**options)
    return weights, memwatch.report()["processes"][0]


def fail(*args, **kwargs):
    raise RuntimeError("injected")


@pytest.mark.parametrize(
    ("target", "still_alerts"),
    [
        ("probes.host.HostProbe.read", ""),
        ("probes.host_peak.HostPeak.begin", "leak"),
        ("probes.host_peak.HostPeak.end", "leak"),
        ("probes.cgroup.HostLimit.usage", "leak spike"),
        ("probes.workers.WorkersProbe.read", "leak spike"),
        ("probes.convolutions.ConvolutionProbe.start", "leak spike"),
        ("torch_private.allocator.devices_in_use", "leak spike"),
        ("rules.leak.LeakRule.observe", "spike"),
        ("rules.spike.SpikeRule.observe", "leak"),
        ("rules.pressure.NearLimitRule.observe", "leak spike"),
        ("diagnosis.leak_search.LeakSearch.advance", "leak spike"),
        ("diagnosis.shape_study.ShapeStudy.explain", "leak spike"),
        ("diagnosis.breakdown.Breakdown.interval_ended", "leak spike"),
        ("recording.writer.Writer.write", "leak spike"),
        ("agent.timeline.Timeline.optimizer_stepped", ""),
        ("alerting.alert_book.AlertBook.reconcile", ""),
    ],
)
def test_a_bug_turns_off_one_part_and_is_logged_once(monkeypatch, caplog, unwatched, target, still_alerts):
    monkeypatch.setattr(f"memwatch.{target}", fail)
    degraded = set()

    def note_degraded(step):
        degraded.update(memwatch.report()["processes"][0]["degraded"] if step % 10 == 0 else ())

    weights, process = watched(each_step=note_degraded)
    assert weights == unwatched
    assert sorted(alert["kind"] for alert in process["alerts"]) == still_alerts.split()
    assert process["status"] == "finished"
    complaints = [message for message in caplog.messages if "injected" in message]
    assert len(complaints) == len(set(complaints)) == len({*degraded, *process["degraded"]}) >= 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_select_conv_backend"),
        (torch.library, "get_kernel"),
    ],
)
def test_a_missing_torch_name_leaves_the_alerts(monkeypatch, unwatched, owner, name):
    monkeypatch.delattr(owner, name, raising=False)
    weights, process = watched()
    assert weights == unwatched and {alert["kind"] for alert in process["alerts"]} == {"leak", "spike"}


def test_a_logging_handler_that_raises_does_not_reach_the_job(unwatched, monkeypatch):
    handler = logging.Handler()
    handler.emit = fail
    monkeypatch.setattr(logging.getLogger("memwatch"), "handlers", [handler])
    weights, process = watched()
    assert weights == unwatched and len(process["alerts"]) == 2


def recorded():
    settings = load_settings()
    with contextlib.suppress(memwatch.MemwatchError):
        return list(reader.read_what_opens(reader.find_run(settings.dir, None), settings.node)[0].values())


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_bad_disk_is_logged_once_and_recording_resumes(small_disk, caplog, unwatched, fault):
    def meddle(step):
        if step == 5:
            wait_for(recorded)
            with contextlib.suppress(OSError):
                (small_disk / "filler").write_bytes(bytes(2 << 20 if fault == "full" else 0))
            if fault == "read-only":  # a remount is refused while files are open for writing
                subprocess.run(["mount", "--bind", "-o", "ro", small_disk, small_disk], check=True)
        if step == 199:
            wait_for(lambda: "recording is failing" in caplog.text)
            if fault == "read-only":
                subprocess.run(["umount", "--lazy", small_disk], check=True)
            (small_disk / "filler").unlink()

    assert watched(each_step=meddle)[0] == unwatched
    assert caplog.text.count("recording is failing") == caplog.text.count(": leak on host") == 1
    assert [(process["status"], len(process["alerts"])) for process in recorded()] == [("finished", 2)]


def test_a_folder_deleted_mid_run_comes_back_whole(tmp_path, unwatched):
    def delete(step):
        if step == 150:
            wait_for(recorded)
            shutil.rmtree((tmp_path / "state").rename(tmp_path / "deleted"))

    assert watched(each_step=delete)[0] == unwatched
    assert [(process["status"], process["steps"], len(process["alerts"])) for process in recorded()] == [
        ("finished", 200, 2)
    ]


@pytest.mark.parametrize("jump", [-86400, 86400])
def test_a_clock_that_steps_changes_no_verdict(monkeypatch, jump):
    real = time.time
    _, process = watched(each_step=lambda step: step == 60 and monkeypatch.setattr(time, "time", lambda: real() + jump))
    assert {alert["kind"] for alert in process["alerts"]} == {"leak", "spike"} and 0 < process["step_seconds"] < 5


@pytest.mark.parametrize("calls", [191, 192, 193])
def test_what_a_job_frees_as_it_ends_resolves_no_leak(calls):
    model, kept = nn.Linear(1, 50_000), []
    with memwatch.start(), torch.no_grad():
        for _ in range(calls):
            kept.append(model(torch.ones(4, 1)))
            time.sleep(0.003)
        kept.clear()
    assert [alert["resolved_step"] for alert in memwatch.report()["processes"][0]["alerts"]] == [None]


def test_a_job_with_no_model_is_recorded_and_sampled_by_the_clock(monkeypatch):
    monkeypatch.setattr(agent, "CLOCK_SECONDS", 0.01)
    with memwatch.start():
        (process,) = wait_for(recorded)
        assert process["steps"] == 0 and process["host"]["rss_bytes"]
    assert reader.read_history(next(reader.process_folders(reader.find_run(load_settings().dir, None))))["host"]


@pytest.mark.parametrize(
    "target",
    [
        "agent.timeline.Timeline.optimizer_stepped",
        "agent.timeline.Timeline.model_called",
        "alerting.evaluator.Evaluator.snapshot",
        "recording.writer.Writer.write",
        "probes.host.HostProbe.read",
        "diagnosis.leak_search.LeakSearch.advance",
    ],
)
def test_after_a_passing_fault_everything_works_again(monkeypatch, caplog, target):
    model, kept = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train_until(condition):
        for _ in range(2000):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            kept.append(torch.ones(50_000))
            time.sleep(0.005)
            if len(kept) % 20 == 0 and condition():
                return
        pytest.fail(str(recorded()[0]["degraded"]))

    def has_recovered():
        return any(not each["degraded"] and each["alerts"] and each["alerts"][0]["holder"] for each in recorded() or [])

    with memwatch.start():
        with monkeypatch.context() as broken:
            broken.setattr(f"memwatch.{target}", wraps(resolve_name(f"memwatch.{target}"))(lambda *_: fail()))
            train_until(lambda: "injected" in caplog.text)
        train_until(has_recovered)
    assert [process["status"] for process in recorded()] == ["finished"]
    complaints = [message for message in caplog.messages if "injected" in message]
    assert len(complaints) == len(set(complaints))


def test_a_fault_in_the_last_write_does_not_turn_a_clean_exit_into_a_kill(monkeypatch):
    write = Writer.write

    def fail_once(*arguments):
        monkeypatch.setattr(Writer, "write", write)
        fail()

    with memwatch.start():
        train(5)
        wait_for(recorded)
        monkeypatch.setattr(Writer, "write", fail_once)
    assert [process["status"] for process in recorded()] == ["finished"]


@needs_cudasim
@pytest.mark.parametrize(
    "sabotage",
    [
        "sys.modules['pynvml'] = None",
        "pynvml.nvmlDeviceGetMemoryInfo = lambda handle: pynvml._nvmlCheckReturn(pynvml.NVML_ERROR_GPU_IS_LOST)",
        "pynvml.nvmlInit = lambda: time.sleep(9999)",
    ],
    ids=["missing", "failing", "hanging"],
)
def test_without_nvml_the_allocator_is_still_watched(tmp_path, sabotage):
    source = f"""
        import sys, time, pynvml, torch
        {sabotage}
        model, kept = torch.nn.Linear(4, 4).cuda(), []
        for _ in range(300):
            kept.append(model(torch.ones(100_000, 4, device="cuda")))
            time.sleep(0.002)
    """
    (process,), done = watch(tmp_path, source, sim=[])
    assert [(alert["kind"], alert["memory"]) for alert in process["alerts"]] == [("leak", "cuda:0")]
    assert process["devices"][0]["free_bytes"] is None and done.stderr.count("NVML is off") == 1
