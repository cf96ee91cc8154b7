"""What the job's log is told, in real training loops."""

import logging
import time

import pytest
import torch
from jobs import needs_cudasim, watch

import memwatch

pytestmark = pytest.mark.slow


def test_a_second_leak_is_logged_with_its_own_step_and_each_record_carries_its_alert(caplog):
    model, buffer, history = torch.nn.Linear(4, 4), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with memwatch.start():
        for step in range(1, 990):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            time.sleep(0.001)
            if step < 200:
                buffer.append(torch.ones(60_000))
            if step > 700:
                history.append(torch.ones(200_000))
    (alert,) = memwatch.report()["processes"][0]["alerts"]
    first, second = [record.alert for record in caplog.records if ": leak on host" in record.message][:2]
    assert first["fired_step"] < 200 and 700 < second["fired_step"] == alert["fired_step"]
    assert second["bytes_per_step"] == pytest.approx(800_000, rel=0.2) and alert["holder"].startswith("history")
    for record in caplog.records:
        assert record.message.startswith(f"memwatch: {record.alert['severity']}: ")
        assert record.levelno == (logging.ERROR if record.alert["severity"] == "critical" else logging.WARNING)


@needs_cudasim
def test_a_recovered_allocation_in_a_slow_step_is_one_info_alert(tmp_path):
    source = """
        import time, torch, memwatch
        class Fallback(torch.nn.Linear):
            def forward(self, x):
                if len(x) == 3:
                    try:
                        torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
                    except torch.OutOfMemoryError:
                        while not memwatch.report()["processes"][0]["alerts"]:
                            time.sleep(0.2)
                return super().forward(x)
        model = Fallback(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(40):
            model(torch.ones(3 if step == 20 else 2, 4, device="cuda")).sum().backward()
            optimizer.step()
    """
    (process,), done = watch(tmp_path, source, sim=["--capacity-mib", 4096])
    assert [(alert["kind"], alert["worst_severity"]) for alert in process["alerts"]] == [("oom", "info")]
    assert done.stderr.count("memwatch: ") == done.stderr.count("memwatch: info: a request for 8,192 MiB failed") == 1


@needs_cudasim
@pytest.mark.parametrize(("steps", "phase"), [(0, "setup"), (3, "between_steps")])
def test_an_oom_outside_any_step_has_a_phase_and_is_told_once_as_fatal(tmp_path, steps, phase):
    source = f"""
        import torch
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for _ in range({steps}):
            model(torch.ones(2, 4, device="cuda")).sum().backward()
            optimizer.step()
        torch.empty(1 << 40, device="cuda")
    """
    (process,), done = watch(tmp_path, source, sim=[], check=False)
    (oom,) = process["alerts"]
    assert (process["status"], oom["post_mortem"]["phase"], oom["lines"][0]["line"]) == ("oom", phase, 7)
    assert done.stderr.count("memwatch: ") == done.stderr.count("memwatch: critical: out of memory on cuda:0") == 1
