from jobs import TESTS

from memwatch import schedule
from memwatch.schedule import Budget, Periodic


def test_a_budget_spends_its_savings_and_then_its_share():
    now = worked = 0.0
    budget = Budget(0.01, savings=3, clock=lambda: now)
    while now < 1000:
        if budget.allows():
            budget.spend(0.1)
            worked += 0.1
        now += 0.1
    assert 12.8 < worked < 13.2


def test_periodic_work_is_frequent_in_a_young_job_and_keeps_to_its_share_later():
    work = Periodic(0.001, every=6, ramp=60, shortest=0.5, longest=100)
    assert [work.rest(0.001, age) for age in (0, 29, 1000)] == [0.5, 3, 6]
    assert (work.rest(0.05, 1000), work.rest(5, 1000)) == (50, 100)


def test_the_docs_give_every_share():
    table = (TESTS.parent / "docs" / "cost.md").read_text()
    rows = {name: row for name, row in vars(schedule).items() if isinstance(row, Periodic | schedule.OnDemand)}
    documented = {name: line for line in table.splitlines() for name in rows if f"`{name}`" in line}
    assert [name for name, row in rows.items() if f"| {100 * row.share:g}% |" not in documented.get(name, "")] == []
