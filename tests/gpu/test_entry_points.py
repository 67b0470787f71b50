"""What only CuPy has: transfers, kernels, draws, and its own ways to call the functions that NumPy has too."""

import importlib

import numpy as np
import pytest

import diffmagic
from diffmagic.core.device import to_host
from tests.gpu import tester, worker
from tests.rules.tester import CONSTANTS, INPUTS, compile_expression, names_in


def after(result, _):
    return result


def on_both(cp):
    cupyx = importlib.import_module("cupyx")
    return {"cp": cp, "cupyx": cupyx, "sp": importlib.import_module("cupyx.scipy.special"), "after": after}


# An expression on the device, and its equal on the host.
PAIRS = [
    ("x.get() * k.get()", "x * k"),
    ("cp.asarray(np.sin(cp.asnumpy(x)) * y.get()) * y", "np.sin(x) * y * y"),
    ("cp.asarray(z.get() ** 2) * z", "z ** 3"),
    ("cp.asarray(x.get() @ y.get()) * p", "x @ y * p"),
    ("float(x @ y) * p", "x @ y * p"),
    ("math.sin(x[0]) * y + x[1].item()", "np.sin(x[0]) * y + x[1]"),
    ("float(x.sum()) * k.get()", "x.sum() * k"),
    ("x.get()[2] * y", "x[2] * y"),
    ("np.array(x.tolist())", "x"),
    ("after(o := np.zeros(6), x.get(out=o))", "x"),
    ("after(o := cp.zeros(6), o.set(x.get() ** 2))", "x ** 2"),
    ("cp.array([s, t, 1.0]) * v", "np.array([s, t, 1.0]) * v"),
    ("cp.array([x[0], x[1] * y[2]])", "np.array([x[0], x[1] * y[2]])"),
    ("cp.array(obj=[x, y], ndmin=3)", "np.array([x, y], ndmin=3)"),
    ("cp.asarray(s) * cp.ascontiguousarray(M.T)", "s * M.T"),
    ("cp.sin(s) * cp.power(t, s) * x", "np.sin(s) * t ** s * x"),
    ("max(s, t) * math.exp(-s) * np.where(s > 0, s, t)[()] * x", "t * np.exp(-s) * s * x"),
    ("cp.full((2, 3), s) * cp.full(3, x[0]) * cp.full_like(k, t)[0]", "np.ones((2, 3)) * s * x[0] * t"),
    ("cp.linspace(s, t, 6) * cp.linspace(x[0], 1.0, 6)", "np.linspace(s, t, 6) * np.linspace(x[0], 1.0, 6)"),
    ("cp.arange(s, 6.0, t)", "np.arange(s, 6.0, t)"),
    ("cp.fft.fftfreq(6, s) * x", "np.fft.fftfreq(6, s) * x"),
    ("cp.r_[x, s, y] * cp.c_[v, w].sum()", "np.r_[x, s, y] * np.c_[v, w].sum()"),
    ("cp.hstack([x, s, y.get()])", "np.hstack([x, s, y])"),
    ("cp.einsum('i,i->i', x, y.get())", "x * y"),
    ("cp.average(x, weights=p.get())", "np.average(x, weights=p)"),
    ("cp.reshape(a=M, newshape=(2, 6)) * cp.flip(a=x)", "M.reshape(2, 6) * x[::-1]"),
    ("cp.stack(tup=[x, y], axis=1)", "np.stack([x, y], 1)"),
    ("cp.matmul(M, K, out=cp.empty((3, 2)))", "M @ K"),
    ("cp.multiply(x, y, cp.empty(6)) + cp.sum(M, 0, None, cp.empty(4))[0]", "x * y + M.sum(0)[0]"),
    ("cp.add.reduce(M) * cp.multiply.accumulate(r)", "M.sum(0) * np.cumprod(r)"),
    ("cp.subtract.outer(v, w) * cp.add.reduceat(x, [0, 1, 4])", "(v[:, None] - w) * np.add.reduceat(x, [0, 1, 4])"),
    ("after(o := cp.zeros(4), cp.add.at(o, idx, x))", "np.bincount(idx, x)"),
    ("after(o := r * 2, cupyx.scatter_add(o, idx, x))", "2 * r + np.bincount(idx, x)"),
    ("after(o := r * 1, cupyx.scatter_max(o, idx, x))", "after(o := r * 1, np.maximum.at(o, idx, x))"),
    ("after(o := z * 1, o.real.__imul__(x))", "z.real * x + 1j * z.imag"),
    ("after(o := z * 1, setattr(o, 'imag', x))", "z.real + 1j * x"),
    ("after(o := x * 1, o[2].__imul__(s))", "x * np.where(np.arange(6) == 2, s, 1)"),
    ("x[idx + 6] * z[idx]", "x[idx] * z[idx]"),
    ("cp.lib.stride_tricks.sliding_window_view(x, 3)", "np.lib.stride_tricks.sliding_window_view(x, 3)"),
    ("after(cp.lib.stride_tricks.as_strided(o := x * 1, (3,), (16,)), o.__imul__(y))", "(x * y)[::2]"),
    ("after(np.lib.stride_tricks.sliding_window_view(o := x * 1, 6), o.__imul__(y))", "(x * y)[None]"),
    ("cupyx.rsqrt(p)", "p ** -0.5"),
    ("cp.get_array_module(x).tanh(x)", "np.tanh(x)"),
    ("cp.fuse(lambda a, b: cp.sum(cp.where(a > 0, cp.exp(a), b)))(x, y)", "np.where(x > 0, np.exp(x), y).sum()"),
    ("sp.softmax(M, 1) * sp.logsumexp(x)", "np.exp(M) / np.exp(M).sum(1)[:, None] * np.log(np.exp(x).sum())"),
    ("sp.expit(s) * x", "x / (1 + np.exp(-s))"),
]


@pytest.mark.kinds("standin", "mock", "gpu")
@pytest.mark.parametrize(("expression", "equal"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_against_the_host(cp, expression, equal):
    if worker.kind == "mock" and "fuse" in expression:
        pytest.skip("fusion needs the driver")
    assert set(tester.check(cp, expression, on_both(cp), quiet=False, equal=equal, libraries=[np])) == {"rule"}


@pytest.mark.parametrize("last_wins", [False, True])
def test_gradient_goes_to_whichever_write_survived(cp, last_wins):
    def loss(x):
        out = cp.zeros(4)
        out[cp.asarray(CONSTANTS["idx"])] = x
        return cp.sum(out**2) / 2

    x = cp.asarray(INPUTS["x"])
    with worker.settings(last_wins=last_wins):
        value, g = diffmagic.value_and_grad(loss)(x)
    assert cp.count_nonzero(g) == 4
    np.testing.assert_allclose(float(g @ x / 2), float(value))


@pytest.mark.kinds("standin", "mock", "gpu")
def test_code_that_the_call_hook_never_sees(cp):
    scope = {"cp": cp}
    exec("def step(a, x):\n    a += cp.sin(x) * cp.where(x > 0, x, 2.0)\n    return cp.sum(a)", scope)
    x = cp.asarray(INPUTS["x"])
    g = diffmagic.gradient(lambda: scope["step"](cp.ones(6), x), {"x": x})
    assert type(g["x"]) is cp.ndarray
    if worker.kind != "mock":
        x = INPUTS["x"]
        np.testing.assert_allclose(g["x"].get(), np.cos(x) * np.where(x > 0, x, 2) + np.sin(x) * (x > 0))


def doubling(cp, form):
    """A function that doubles an array in a kernel of the user's."""
    if form != "raw":
        kernel = cp.ElementwiseKernel("float64 x", "float64 y", "y = 2 * x", "twice")
        return kernel if form == "returning" else lambda x: after(out := cp.empty(6), kernel(x, out))
    source = 'extern "C" __global__ void twice(const double* x, double* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }'
    kernel = cp.RawKernel(source, "twice")
    return lambda x: after(out := cp.zeros(6), kernel((1,), (6,), (x, out)))


@pytest.mark.parametrize("form", ["returning", "writing", "raw"])
def test_users_kernel_is_reported(cp, form):
    x, twice = cp.asarray(INPUTS["x"]), doubling(cp, form)
    with pytest.warns(diffmagic.GradientWarning, match="twice"):
        g = diffmagic.gradient(lambda: cp.sum(twice(x) + x), {"x": x})
    assert [(finding.kind, finding.params) for finding in g.findings] == [("escaped", ("x",))]
    np.testing.assert_allclose(float(g.value), 3 * INPUTS["x"].sum())


def seeded(cp, expression):
    names = names_in(expression)
    function = compile_expression(expression, ["rng", "old", *names], {"cp": cp, "after": after})

    def loss(*values):
        cp.random.seed(3)
        return tester.project(function(cp.random.default_rng(4), cp.random.RandomState(5), *values))

    return loss, [tester.moved(cp, INPUTS[name].copy()) for name in names]


@pytest.mark.parametrize(
    "expression",
    [
        "cp.random.normal(x, p) + cp.random.normal(s, t, (2, 6))",
        "old.normal(scale=p, loc=s) * old.randn(6)",
        "cp.random.lognormal(x, u) + old.laplace(x, t) + old.gumbel(s, p) + old.logistic(x, p)",
        "cp.random.uniform(-p, q) * rng.uniform(s, t, 6) * rng.random(6)",
        "cp.random.exponential(p) + rng.exponential(t, 6) + old.rayleigh(p)",
        "old.weibull(p) + old.pareto(p + 2) + old.power(q)",
        "cp.random.gamma(2.0, p) + rng.gamma(3.0, t, 6)",
        "cp.random.multivariate_normal(v, A @ A.T, 2)",
        "x * rng.standard_normal(out=cp.empty(6)) + cp.random.rand(6)",
        "cp.random.choice(x, 4) * old.choice(y, 4, replace=False) * x[cp.random.choice(6, 4)]",
        "cp.random.permutation(M) * after(o := N * 1, old.shuffle(o))",
        "x[cp.random.randint(0, 6, 9)] * x[rng.integers(0, 6, 9)]",
    ],
)
def test_draws_are_those_of_the_plain_run(cp, expression):
    loss, values = seeded(cp, expression)
    value, gradients = diffmagic.value_and_grad(loss, tuple(range(len(values))))(*values)
    np.testing.assert_allclose(float(value), float(loss(*values)), rtol=1e-12)
    ways = [tester.moved(cp, way) for way in tester.directions([to_host(each) for each in values], 0)]
    np.testing.assert_allclose(float(tester.along(gradients, ways)), tester.slope(loss, values, ways), rtol=1e-5)


@pytest.mark.parametrize(
    "expression",
    ["cp.random.poisson(p)", "rng.binomial(5, u)", "old.beta(p, 2.0)", "cp.random.choice(6, 3, p=p / p.sum())"],
)
def test_draw_without_a_path_is_reported(cp, expression):
    loss, values = seeded(cp, expression)
    with pytest.warns(diffmagic.GradientWarning, match="sampled"):
        diffmagic.grad(loss)(*values)


def test_draw_refuses_what_cupy_refuses(cp):
    with pytest.raises(ValueError, match="scale < 0"):
        diffmagic.grad(lambda x: cp.random.exponential(x).sum())(-cp.ones(2))
