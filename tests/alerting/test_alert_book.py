from hypothesis import given
from hypothesis import strategies as st
from scripted_job import GPU

from memwatch.alerting.alert_book import AlertBook, Condition, Key
from memwatch.memory import HOST, WORKERS
from memwatch.recording.model import EVENT_SECONDS, SEVERITIES


def condition(severity="info", kind="leak", memory=HOST, summary="grows", diagnosis=None, occurrence=0, **details):
    return Condition(Key(kind, memory), severity, summary, details, diagnosis, occurrence)


def play(*rounds, seconds=1):
    """Each round is what is true at that step. Returns the book, and each round's changes."""
    book = AlertBook()
    changes = [book.reconcile(true, step, step * seconds) for step, true in enumerate(rounds, start=1)]
    return book, [" ".join(change.change for change in each) for each in changes]


def test_an_alert_opens_follows_its_figures_in_silence_and_resolves():
    book, changes = play([condition(steps_to_oom=9)], [condition(summary="still", steps_to_oom=8)], [], [])
    (alert,) = book.alerts
    assert changes == ["opened", "", "resolved", ""]
    assert (alert["fired_step"], alert["resolved_step"], alert["summary"], alert["steps_to_oom"]) == (
        1,
        3,
        "still",
        None,
    )


def test_only_a_new_high_is_an_escalation_and_the_worst_is_kept():
    book, changes = play(*([condition(severity)] for severity in ("info", "warning", "info", "warning", "info")))
    assert changes == ["opened", "escalated", "updated", "updated", "updated"]
    assert (book.alerts[0]["severity"], book.alerts[0]["worst_severity"]) == ("info", "warning")


def test_what_comes_back_opens_anew_with_nothing_left_of_the_first_but_its_worst():
    book, changes = play([condition("critical", holder="buffer")], [], [condition()], [condition("warning")])
    (alert,) = book.alerts
    assert changes == ["opened", "resolved", "opened", "escalated"]
    assert (alert["fired_step"], alert["resolved_step"], alert["holder"]) == (3, None, None)
    assert alert["worst_severity"] == "critical"


def test_another_leak_between_two_evaluations_opens_anew_too():
    book, changes = play([condition(occurrence=1)], [condition(occurrence=2)])
    assert (changes, book.alerts[0]["fired_step"]) == (["opened", "opened"], 2)


def test_each_holder_is_told_once():
    answers = [condition(holder=name, diagnosis="what grows:") for name in ("a", "a", "b", "a")]
    assert play([condition()], *([each] for each in answers))[1] == ["opened", "diagnosed", "", "diagnosed", "updated"]
    assert play(answers[:1], answers[:1])[1] == ["opened", ""]


def test_an_event_expires_unless_it_recurs_and_opens_anew_only_after_that():
    first, second, third = ([condition("warning", "oom", occurrence=number)] for number in (1, 2, 3))
    book, changes = play(first, first, second, seconds=10)
    assert (changes, book.alerts[0]["expires_at"]) == (["opened", "", "updated"], 30 + EVENT_SECONDS)
    book, changes = play(first, first, third, seconds=EVENT_SECONDS + 1)
    assert (changes, book.alerts[0]["fired_step"]) == (["opened", "", "opened"], 3)


def test_a_cause_that_notifies_holds_back_its_symptom_for_as_long_as_it_fires():
    near = condition("warning", "near_oom")
    assert play([condition("warning", memory=WORKERS), near], [near])[1] == ["opened", "resolved opened"]
    assert play([condition("info"), near])[1] == play([condition("critical", memory=GPU), near])[1] == ["opened opened"]


def test_a_symptom_that_was_open_before_its_cause_is_not_called_resolved():
    near = condition("info", "near_oom")
    book, changes = play([near], [condition("critical"), near])
    assert changes == ["opened", "opened"] and book.is_firing(near.key)


def test_of_two_conditions_with_one_key_the_more_severe_counts():
    book, _ = play([condition("warning", summary="worse"), condition("info")])
    assert [alert["summary"] for alert in book.alerts] == ["worse"]


CONDITIONS = st.builds(
    condition, st.sampled_from(SEVERITIES), st.sampled_from(["leak", "spike"]), st.sampled_from([HOST, GPU])
)


@given(st.lists(st.lists(CONDITIONS, max_size=4), max_size=12))
def test_whatever_went_before_the_firing_alerts_are_the_conditions(rounds):
    book, worst = AlertBook(), {}
    for step, true in enumerate(rounds):
        before = [(alert, dict(alert)) for alert in book.alerts]
        book.reconcile(true, step, step)
        expected = {}
        for each in true:
            for table in (expected, worst):
                name = each.key.kind, each.key.memory.name
                table[name] = max(table.get(name, "info"), each.severity, key=SEVERITIES.index)
        alerts = {(alert["kind"], alert["memory"]): alert for alert in book.alerts}
        assert {name: each["severity"] for name, each in alerts.items() if each["resolved_step"] is None} == expected
        assert {name: each["worst_severity"] for name, each in alerts.items()} == worst
        assert all(alert == copy for alert, copy in before) and book.reconcile(true, step, step) == []
