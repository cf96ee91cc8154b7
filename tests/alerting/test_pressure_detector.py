from scripted_job import ScriptedJob

from memwatch.alerting.events import DeviceRead, DriverRead, LimitRead
from memwatch.memory import DriverReading, Usage
from memwatch.wording import GIB, MIB


def test_a_buffer_that_fills_to_97_percent_is_near_the_limit_once_it_is_no_leak():
    job, full = ScriptedJob(), int(9.7 * GIB) - 100 * MIB
    job.run(400, rate=(full - GIB) // 400)
    assert job.firing() == {"leak": "critical"}
    job.run(1000, full)
    assert job.firing() == {"near_oom": "warning"} and "97% of the 10.0 GiB" in job.alerts()["near_oom"]["summary"]
    assert job.alerts()["leak"]["worst_severity"] == "critical"


def test_other_processes_lower_the_limit_and_are_named():
    job = ScriptedJob()
    job.run(24, 4 * GIB)
    reserved = job.reading.reserved
    driver = DriverReading(10 * GIB, 100 * MIB, reserved + GIB // 2, 10 * GIB - 100 * MIB - reserved - GIB // 2)
    job.submit(DriverRead(job.device, driver, job.reading, job.clock.now))
    job.run(24, 4 * GIB)
    (device,) = job.evaluator.snapshot().devices
    assert (device["limit_bytes"], device["outside_torch_bytes"]) == (reserved + 100 * MIB, GIB // 2)
    assert job.alerts()["near_oom"]["cause"] == "other processes hold 5,432 MiB of this GPU"


def test_a_memory_fraction_that_is_set_later_becomes_the_limit():
    job = ScriptedJob()
    job.run(24, 4 * GIB)
    job.submit(DeviceRead(job.device, job.reading._replace(allocated=0), 4 * GIB + 200 * MIB, job.clock.now))
    assert job.alerts() == {} and job.evaluator.snapshot().devices[0]["allocated_bytes"] == 4 * GIB
    job.run(24, 4 * GIB)
    assert job.firing() == {"near_oom": "warning"}


def test_the_host_is_judged_by_its_limit_and_resolves():
    job = ScriptedJob(capacity=None)
    for share, readings, firing in ((0.5, 10, {}), (0.95, 3, {"near_oom": "warning"}), (0.5, 200, {})):
        for _ in range(readings):
            job.submit(LimitRead(0, Usage(int(share * GIB), GIB)))
        assert job.firing() == firing


def test_retries_with_much_split_memory_are_fragmentation_until_they_stop():
    job = ScriptedJob()
    for retries in range(7):
        job.run(24, retries=retries, split_peak=3 * GIB)
    assert job.firing() == {"fragmentation": "info"}
    job.run(530)
    assert job.firing() == {}
