"""Every check of every acceptance case, as tests/score_cases.py makes them."""

import json

import pytest
import score_cases
from jobs import CASES, needs_cudasim

pytestmark = pytest.mark.slow

EVERY_CASE = [
    pytest.param(file.with_name(name), case, id=name, marks=[needs_cudasim] * ("sim" in case))
    for file in sorted(CASES.glob("**/expected.json"))
    for name, case in json.loads(file.read_text()).items()
]


@pytest.mark.parametrize(("script", "case"), EVERY_CASE)
def test_case(script, case):
    process, status = score_cases.run_case(script, case, real=False)
    checks = score_cases.judge(process, status, script, case)
    assert [check for check, holds in checks.items() if not holds] == [], json.dumps(process and process["alerts"])
    assert (process["steps"], process["degraded"]) == (case["steps"], [])
