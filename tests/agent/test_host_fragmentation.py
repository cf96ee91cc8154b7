"""Resident memory that grows while the heap in use does not."""

from memwatch.agent.alerts import AlertBook
from memwatch.agent.faults import Faults
from memwatch.agent.leaks import Leaks
from memwatch.agent.memories import Memories
from memwatch.probes.cgroup import Usage
from memwatch.wording import GIB, MIB


def first_alert_step(transient):
    memories, alerts = Memories(Faults()), AlertBook(on_news=lambda: None)
    memories.host_usage = Usage(2 * GIB, 24 * GIB)
    leaks = Leaks(memories, alerts, first_use={}, budget=None)
    leaks.host_transient = transient
    for step in range(1, 5000):
        leaks.observe({("host", "resident"): [(step, GIB + step * 2 * MIB, 0)]}, step)
    memories.host.close()
    return alerts.firing("leak", "host")["fired_step"]


def test_growth_that_large_steps_could_cause_is_waited_out_up_to_a_quarter_of_the_limit():
    assert first_alert_step(2 * MIB) < 250
    assert 1000 < first_alert_step(100 * MIB) < 1300
    assert 3000 < first_alert_step(10 * GIB) < 3700
