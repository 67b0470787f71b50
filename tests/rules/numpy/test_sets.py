import pytest

from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.unique(x)",
        "np.unique(np.tile(z, 2))",
        "np.unique(M, True, True, True)",
        "np.unique(np.tile(M, (2, 1)), axis=0, return_counts=True)",
        "np.unique(x > 0) * s",
        "np.unique_values(np.tile(x, 2))",
        "np.unique_all(x)",
        "np.unique_counts(M).values",
        "np.unique_inverse(x)",
        "np.union1d(x, [s, 1.0])",
        "np.intersect1d(x, x[:3], return_indices=True)",
        "np.setdiff1d(x, x[2:4], assume_unique=True)",
        "np.setxor1d(ar1=x, ar2=v)",
        "np.sort_complex(z)",
        "np.sort_complex(x)",
    ],
)
def test_rule(expression):
    check(expression)
