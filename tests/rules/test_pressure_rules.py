from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from memwatch.rules.pressure import FragmentationRule, NearLimitRule
from memwatch.wording import GIB


def changes(severities):
    return [now for before, now in pairwise([None, *severities]) if now != before]


def near(shares):
    rule = NearLimitRule()
    return changes(rule.observe(share) or rule.severity for share in shares)


def test_a_steady_97_percent_is_info_and_a_rise_is_a_warning():
    assert near([0.97] * 500) == ["info"]
    assert near([0.8] * 50 + [0.95] * 5) == ["warning"]


def test_near_the_limit_resolves_only_after_a_long_time_clear():
    assert near([0.95] * 20 + [0.5] * 100 + [0.95] + [0.5] * 200) == ["info", None]


@given(st.lists(st.floats(0, 0.919), max_size=300))
def test_peaks_with_room_never_fire(shares):
    assert near(shares) == []


def fragmentation(retry_steps, split, ooms=False, steps=1000):
    rule, retries, verdicts = FragmentationRule(), 0, []
    for step in range(1, steps):
        retries += step in retry_steps
        rule.observe(step, retries, retries * ooms, 5 * GIB, split, 10 * GIB)
        verdicts.append(rule.severity)
    return changes(verdicts)


def test_repeated_retries_with_much_split_memory_fire_and_resolve():
    assert fragmentation(range(20, 120, 20), 3 * GIB) == ["info", None]
    assert fragmentation(range(20, 120, 20), 5 * GIB)[0] == "warning"


def test_a_big_cache_a_few_retries_or_failed_allocations_are_no_fragmentation():
    assert fragmentation([], 6 * GIB) == fragmentation([1, 2, 3, 5, 8, 40], 6 * GIB) == []
    assert fragmentation(range(20, 900, 20), GIB // 10) == fragmentation(range(20, 900, 20), 3 * GIB, ooms=True) == []
