import pytest

from tests.rules.tester import check

bn = pytest.importorskip("bottleneck")


@pytest.mark.parametrize(
    "expression",
    [
        "bn.nanmean(k + holes), bn.nansum(M, 1), bn.nanstd(k + holes, ddof=1), bn.nanvar(M, axis=0)",
        "bn.nanmedian(k + holes), bn.median(M, 1), bn.nanmax(k + holes), bn.nanmin(M, 0)",
        "np.nansum(bn.push(k + holes) ** 2), np.nansum(bn.push(np.outer(k + holes, x), 1, 0) ** 2)",
    ],
)
def test_rule(expression):
    check(expression, {"bn": bn}, single=False)
