import pytest

from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.emath.sqrt(x)",
        "np.emath.sqrt(s)",
        "np.emath.log(x) + np.emath.log2(p) + np.emath.log10(z)",
        "np.emath.arcsin(3 * x)",
        "np.emath.arccos(3 * x)",
        "np.emath.arctanh(3 * x)",
        "np.emath.logn(t, [-s, s])",
        "np.emath.power(x, s)",
    ],
)
def test_rule(expression):
    check(expression)
