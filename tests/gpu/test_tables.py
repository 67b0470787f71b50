"""The expression tables of tests/rules, on device arrays."""

import importlib
import re
import traceback

import pytest

from tests.gpu import tester, worker

FAMILIES = """
    everyday numpy.calculus numpy.decompositions numpy.fft numpy.functional numpy.linalg numpy.polynomials numpy.sets
    numpy.statistics scipy.special
"""
# CuPy has other random numbers, and the draws have tests of their own.
OTHERWISE = re.compile(r"random")
# The rules that transfer where CuPy's function doesn't: to choose a formula or entries, or to upload a list.
WAITING = re.compile(r"\.det\(|pinv|polyfit|polymul|quantile|percentile|\.at\(|where=|freq\(|arange\(s|space\(s")
# Without values, the mock can't run these.
NEED_VALUES = re.compile(r"cmath")


@pytest.mark.kinds("standin", "mock", "gpu")
@pytest.mark.parametrize("family", FAMILIES.split())
def test_table(cp, family):
    failures, outcomes = [], []
    package, dot, name = family.rpartition(".")
    for expression, scope, options in tester.table_of(
        importlib.import_module(f"tests.rules.{package}{dot}test_{name}")
    ):
        if OTHERWISE.search(expression) or (worker.kind == "mock" and NEED_VALUES.search(expression)):
            continue
        try:
            outcomes += tester.check(cp, expression, scope, quiet=not WAITING.search(expression), **options)
        except Exception:
            failures.append(f"{expression}\n{traceback.format_exc(-4)}")
    assert not failures, "\n".join(failures)
    assert outcomes.count("rule") > len(outcomes) / 2, outcomes
