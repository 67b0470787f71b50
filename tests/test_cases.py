"""Whole cells from tests/cases, against closed forms and finite differences of the plain program."""

import pytest

from tests.cases import FOLDER, load
from tests.cases.judge import judge

# These take too long here. `python -m tests.cases` runs them, as it does calls.txt.
SLOW = {"fits"}
CASES = [case for file in sorted(FOLDER.glob("*.toml")) if file.stem not in SLOW for case in load(file)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(nb, case):
    outcome, reason = judge(nb, case, quick=True)
    if outcome == "skipped":
        pytest.skip(reason)
    may_be_numeric = case.get("numeric") or "numeric" in case.get("finding", {}).get("kind", "").split("|")
    assert outcome in ("right", case.get("limited")) or (outcome == "numeric" and may_be_numeric), reason


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"gradient": {"a": "5.0"}}, "silent"),
        ({"finding": {"kind": "kink", "param": "a"}}, "silent"),
        ({"params": "a b"}, "false alarm"),
        ({"params": "a b", "gradient": {"b": "1.0"}}, "explained"),
        ({"cell": "a + undefined"}, "crashed"),
        ({"needs": "no-such-package"}, "skipped"),
        ({"values": {"a": 1.0}, "cell": "(a - 2) ** 2 + 1"}, "silent"),
    ],
)
def test_the_judge_sees_faults(nb, changes, outcome):
    case = {"setup": "a, b = 3.0, 1.0", "params": "a", "cell": "a * a", "gradient": {"a": "fd"}}
    assert judge(nb, case | changes).outcome == outcome
