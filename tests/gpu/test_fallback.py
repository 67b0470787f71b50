"""`--device gpu` where CuPy refuses what NumPy takes, and calls whose arguments the two order differently."""

import inspect
import io

import numpy as np
import pytest

from diffmagic.dispatch.mirrors import rebound
from tests.gpu import tester
from tests.gpu.test_calls import compare, differentiate, inputs

ON_HOST = [
    "x[np.argsort(y, kind='quicksort')]",
    "x * np.sort(k, kind='heapsort')",
    "x[y.argsort(kind='mergesort')]",
    "np.where(x > 0, 'a', 'bc').size * x",
    "x * len(np.array([1, 2]).astype(str)[0])",
]
# The stand-in takes some of these.
REFUSED = [
    "np.linalg.solve(A, T)",
    "np.pad(x, 1, 'median')",
    "np.quantile(x, 0.3, method='hazen')",
    "np.percentile(x, [20, 70], method='weibull')",
]
NO_NUMBERS = [
    "x * (np.array(list('abcabc')) == 'a')",
    "x * (np.full(6, 'a') == 'a')",
    "x * len(np.zeros(2, 'U3')[0] + 'a')",
    "x * np.zeros(2, [('a', float), ('b', int)])['a'].size",
    "x * len(np.empty(3, object))",
    "x * np.diff(np.arange('2020-01', '2020-08', dtype='datetime64[M]').astype('datetime64[D]')).astype(float)",
    "x * ((np.datetime64('2020-01-01') + np.arange(6)) > np.datetime64('2020-01-03'))",
    "x * (np.array(list('abcd'))[idx] == 'c')",
    "x * np.unique(np.array(list('abcabc')), return_inverse=True)[1]",
    "x * np.isin(np.array(list('abcabc')), ['a', 'c'])",
    "x * len(k.astype(object))",
    "x * len(np.zeros_like(k, dtype=object))",
    "x * len(np.array(k, dtype=str))",
]
OTHERS = [
    "np.pad([s, 2.0, t], 1, 'median')",
    "np.linalg.slogdet(A).logabsdet * np.linalg.eigh(S).eigenvalues * np.linalg.svd(A).S * np.linalg.qr(A).R ** 2",
    "np.vectorize(lambda a, b: a * b if a > 0 else b)(x, k)",
]


@pytest.mark.parametrize("call", ON_HOST + REFUSED + NO_NUMBERS + OTHERS)
def test_moved_call_has_numpys_answer(cp, call):
    got = differentiate(f"project({call})", inputs(), "--device gpu")
    compare(got, call)
    assert call not in ON_HOST or "host" in {finding.kind for finding in got.findings}


@pytest.mark.kinds("mock")
@pytest.mark.parametrize("call", ON_HOST + REFUSED + NO_NUMBERS)
def test_real_cupys_refusal_is_noted(cp, call):
    got = differentiate(f"project({call})", inputs(), "--device gpu")
    assert call in NO_NUMBERS or "host" in {finding.kind for finding in got.findings}


@pytest.mark.kinds("standin", "mock", "gpu")
@pytest.mark.parametrize("call", ["np.sort(x, kind='none')", "np.concatenate([x, M])", "np.zeros(-1) + x"])
def test_real_error_is_numpys(cp, call):
    with pytest.raises(ValueError) as want:
        eval(call, inputs())
    with pytest.raises(ValueError) as got:
        differentiate(f"project({call})", inputs(), "--device gpu")
    assert (str(got.value), got.value.__context__) == (str(want.value), None)


@pytest.mark.parametrize("error", ["TypeError", "ValueError"])
@pytest.mark.parametrize("call", ["np.apply_along_axis(fail, 0, x)", "np.apply_over_axes(fail, k, 0)"])
def test_callback_that_fails_runs_once(cp, call, error):
    seen = []
    with pytest.raises((TypeError, ValueError), match="mine"):
        differentiate(
            f"def fail(*_):\n    seen.append(1)\n    raise {error}('mine')\n{call} * x",
            inputs() | {"seen": seen},
            "--device gpu",
        )
    assert seen == [1]


@pytest.mark.kinds("mock")
def test_failed_call_writes_once(cp):
    file = io.StringIO()
    with pytest.raises(TypeError):
        differentiate("np.savetxt(file, k, '%c', header='top')\nx.sum()", inputs() | {"file": file}, "--device gpu")
    assert file.getvalue() == "# top\n"


@pytest.mark.kinds("standin", "mock", "gpu")
def test_options_keep_their_meaning_between_namesakes(cp):
    pairs = [
        (func, vars(theirs)[name])
        for ours, theirs in ((cp, np), (cp.linalg, np.linalg), (cp.fft, np.fft))
        for name, func in vars(ours).items()
        if inspect.isfunction(func) and inspect.isfunction(getattr(vars(theirs).get(name), "__wrapped__", None))
    ]
    assert len(pairs) > 150
    for func, other in [*pairs, *(pair[::-1] for pair in pairs)]:
        ours, theirs = (
            [p for p in inspect.signature(f).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            for f in (func, other)
        )
        args, kwargs = rebound(func, other, ours, {})
        assert all(name == given.name for name, given in kwargs.items())
        for given, taken in zip(args, theirs, strict=False):
            assert given.name == taken.name or given.empty in (given.default, taken.default), (func, given)


@pytest.mark.parametrize(
    ("expression", "equal"),
    [
        ("x[cp.argmax(M, 0, None, None, True)]", "x[M.argmax(0)[None]]"),
        ("x[cp.nanargmin(M, 0, dtype=None)]", "x[M.argmin(0)]"),
        ("cp.histogram2d(k, k, 2, None, p)[0]", "np.histogram2d(k, k, 2, weights=p)[0]"),
        ("cp.histogramdd(k[:, None], 2, None, p, True)[0]", "np.histogramdd(k[:, None], 2, None, True, p)[0]"),
    ],
)
def test_cupys_order_of_arguments(cp, expression, equal):
    assert set(tester.check(cp, expression, {"cp": cp}, quiet=False, equal=equal, libraries=[np])) == {"rule"}


@pytest.mark.parametrize("call", ["np.histogram2d(k, k, 2, None, True)[0] * s", "x[np.argmax(M, 0, np.zeros(4, int))]"])
def test_numpys_order_of_arguments(cp, call):
    got = differentiate(f"project({call})", inputs(), "--device gpu")
    compare(got, call)
