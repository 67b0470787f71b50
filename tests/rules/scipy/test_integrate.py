import math

import numpy as np
import pytest
from scipy import integrate, interpolate, linalg, special

import diffmagic
from tests.rules.tester import check

TIGHT = {"rtol": 1e-12, "atol": 1e-12}
EXACT = {"epsabs": 1e-12, "epsrel": 1e-12}


def pendulum(t, state, a, b):
    return state[1], -a * math.sin(state[0]) - b * state[1] + np.cos(t)


def solved(*args, **options):
    result = integrate.solve_ivp(*args, method="DOP853", **TIGHT, **options)
    return result.t[[0, -1]], result.y[:, -1] if options.get("t_eval") is None else result.y


def thrown(speed, drag):
    def landing(t, state):
        return state[0] + drag / 9

    landing.terminal = True
    result = integrate.solve_ivp(
        lambda t, y: [y[1], -9.8 - drag * y[1]],
        (0, 9),
        [0, speed],
        method="DOP853",
        events=[landing, lambda t, y: y[1], lambda t, y: t - 8],
        **TIGHT,
    )
    return result.t[-1], result.y[:, -1], result.t_events[1], result.y_events[1]


SCOPE = {name: value for name, value in globals().items() if not name.startswith("_")}


@pytest.mark.parametrize(
    "expression",
    [
        "integrate.trapezoid(x, y), integrate.trapezoid(M, dx=s, axis=0), integrate.trapezoid(M, N)",
        "integrate.simpson(x, x=np.cumsum(p)), integrate.simpson(x[:5], dx=s), integrate.simpson(M, x=v, axis=0)",
        "integrate.simpson(x[:2]), integrate.cumulative_trapezoid(M, r, initial=0), integrate.cumulative_trapezoid(z)",
        "integrate.cumulative_simpson(x, x=np.cumsum(p), initial=s), integrate.cumulative_simpson(T, dx=s, axis=1)",
    ],
)
def test_samples(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize(
    "expression",
    [
        "integrate.quad(lambda a, b: math.exp(-b * a * a), t, -s, args=s, **EXACT)[0], integrate.quad(np.cos, 0, s)[0]",
        "integrate.quad(lambda a: a * np.exp(-s * a), t, np.inf, **EXACT)[0]",
        "integrate.quad(lambda a: np.sqrt(s * s - a * a), 0, s, **EXACT)[0]",
        "integrate.quad(lambda a: s * a, 0, 1, weight='cos', wvar=t)[0]",
        "integrate.quad(lambda a: np.exp(1j * s * a), 0, t, complex_func=True)[0]",
        "integrate.quad_vec(lambda a: np.sin(a * M), 0, s)[0], integrate.fixed_quad(lambda a: a**s, 1, t, n=3)[0]",
        "integrate.odeint(lambda y, t, a, b: pendulum(t, y, a, b), [s, 0], [0, 0.2, 0.4 * s], (t, 0.1), **TIGHT)",
        "solved(pendulum, (s, 0.2 * t), v[:2], args=[t, s])",
        "solved(lambda _, y: -1j * s * y, (0, 1), z[:2], t_eval=[0.1, s], vectorized=True)",
        "integrate.solve_ivp(lambda _, y: -s * y, (0, 1), [t], 'DOP853', dense_output=True, **TIGHT).sol(u)",
        "thrown(t, s)",
    ],
)
def test_functions(expression):
    check(expression, SCOPE, single=False, tolerance=3e-5)


def quad(*args, **options):
    return integrate.quad(*args, **options)[0]


def final(f, y0, end=2.0, **options):
    return integrate.solve_ivp(f, (0, end), [y0], **options).y[0, -1]


def tracking(a, method):
    """Stiff, and the state follows cos(a t) closely."""
    options = {"method": method, "rtol": 1e-7, "atol": 1e-9}
    return final(lambda t, y: -1e6 * (y**3 - (2 + np.cos(a * t)) ** 3) - a * np.sin(a * t), 3.0, **options)


@pytest.mark.parametrize(
    ("found", "exact"),
    [
        (lambda a: quad(lambda x: x ** (a - 1) * np.exp(-x), 0, np.inf), special.gamma),
        (lambda a: quad(lambda x: np.exp(-a * x * x), -np.inf, np.inf), lambda a: np.sqrt(np.pi / a)),
        (lambda a: quad(lambda x: 1 / np.sqrt(a - x), 0, a), lambda a: 2 * np.sqrt(a)),
        (lambda a: quad(lambda x: 1 / np.sqrt(a**3 - x * x), 0, a**1.5) + a, lambda a: a),
        (lambda a: quad(lambda x: abs(x - a), 0, 1), lambda a: a * a - a + 0.5),
        (lambda a: quad(lambda x: 1 + (a - 0.7) * np.sin(90 * x), 0, 1), lambda a: a * (1 - np.cos(90)) / 90),
        (lambda a: quad(lambda x: x if x < 0.3 else 2.0, 0, a), lambda a: 2 * a),
        (lambda a: quad(lambda x: x if x < 0.69999 else 2.0, 0, a, points=[0.69999]), lambda a: 2 * a),
        (lambda a: quad(lambda x: math.sin(x) / x, a - 0.7, 1), lambda a: -a),
        (lambda a: quad(lambda x: a * np.exp(-1e6 * (x - 0.5) ** 2), 0, 1), lambda a: a * np.sqrt(np.pi) / 1e3),
        (lambda a: quad(lambda x: a, 0, 1, weight="alg", wvar=(a, 0)), lambda a: a / (a + 1)),
        (lambda a: integrate.dblquad(lambda y, x: a * y * x**2, 0, a, 0, lambda x: a * x)[0], lambda a: a**8 / 10),
        (lambda a: integrate.dblquad(lambda y, x: x * y, 0, 1, 0, a)[0], lambda a: a * a / 4),
        (lambda a: final(lambda t, y: 9 * (a - y), 0.7, 1.0), lambda a: a * (1 - np.exp(-9))),
        (lambda a: final(lambda t, y: -3 * y, a - 0.7), lambda a: a * np.exp(-6)),
        (lambda a: final(lambda t, y: (a - 0.7) * np.cos(40 * t), 1.0), lambda a: a * np.sin(80) / 40),
        (lambda a: final(lambda t, y: a if t > 1.5 else 0.0, 0.0, rtol=1e-8, atol=1e-8), lambda a: a / 2),
        (lambda a: final(lambda t, y: max(t - a, 0), 0.0, rtol=1e-9, atol=1e-9), lambda a: (2 - a) ** 2 / 2),
        (lambda a: tracking(a, "BDF"), lambda a: np.cos(2 * a)),
        (lambda a: final(lambda t, y: 1e6 * (a * a - y), 0.49, method="LSODA"), np.square),
        (lambda a: final(lambda t, y: 1e6 * (y - a * a), 0.49, -2.0, method="LSODA"), np.square),
    ],
)
def test_closed_forms(found, exact):
    assert diffmagic.grad(found)(0.7) == pytest.approx(diffmagic.grad(exact)(0.7), rel=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        interpolate.CubicSpline,
        interpolate.make_interp_spline,
        lambda x, y: lambda point: np.interp(point, x, y),
    ],
)
def test_a_piecewise_integrand_is_cut_where_its_pieces_meet(make):
    knots, calls = np.linspace(0, 5, 20) ** 1.1, []

    def area(a, **options):
        curve = make(knots, np.sin(a * knots))
        return quad(lambda x: (calls.append(x), curve(2 * x) ** 2)[1], 0, 2.5, **options)

    exact = (area(0.70001, points=knots / 2) - area(0.69999, points=knots / 2)) / 2e-5
    calls.clear()
    area(0.7, epsabs=1e-4)
    own = len(calls)  # SciPy makes these again
    assert diffmagic.grad(area)(0.7, epsabs=1e-4) == pytest.approx(exact, rel=1e-7)
    assert len(calls) - 2 * own < 2000


def test_the_integral_of_a_dense_solution():
    def area(a):
        path = integrate.solve_ivp(lambda t, y: -a * y, (0, 9), [1.0], dense_output=True, rtol=1e-8, atol=1e-10).sol
        return quad(lambda t: path(t)[0], 0, 9)

    assert diffmagic.grad(area)(0.7) == pytest.approx((7.3 * np.exp(-6.3) - 1) / 0.49)


def test_second_derivatives_of_a_stiff_problem():
    assert diffmagic.hessian(tracking)(0.7, "Radau") == pytest.approx(-4 * np.cos(1.4), rel=1e-4)


def test_a_large_stiff_system_whose_couplings_appear_late():
    def loss(a):
        def f(t, u):
            return 3e3 * a * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) - max(t - 0.5, 0) * a * np.roll(u, 9)

        start = 1 + np.cos(np.arange(30) * np.pi / 15)
        return np.mean(integrate.solve_ivp(f, (0, 1), start, "BDF", rtol=1e-6).y[:, -1])

    assert diffmagic.grad(loss)(0.7) == pytest.approx(-np.exp(-0.7 / 8) / 8, rel=1e-4)


@pytest.mark.parametrize(("size", "speed", "method"), [(3, 1.0, "RK45"), (3, 1e4, "Radau"), (30, 1e4, "BDF")])
def test_the_columns_of_a_linear_system(size, speed, method):
    """The flow is lopsided, so that a transposed factorisation would show."""
    flow = speed * (np.roll(np.eye(size), 1, 0) + 2 * np.roll(np.eye(size), -1, 0) - 3 * np.eye(size))
    losses, start, times = np.diag(np.linspace(0, 1, size)), np.linspace(1, 2, size), [0.3, 1.0]

    def states(a):
        matrix = flow - a * losses
        return integrate.solve_ivp(lambda t, y: matrix @ y, (0, 1), start, method, times, rtol=1e-6, atol=1e-9).y.T

    exact = [linalg.expm_frechet(t * (flow - 0.7 * losses), -t * losses)[1] @ start for t in times]
    assert diffmagic.jacobian(states)(0.7) == pytest.approx(np.array(exact), rel=1e-5)


def into(buffer, a, y):
    buffer[:] = -a * y
    return buffer


@pytest.mark.parametrize(
    "slope",
    [
        lambda buffer, a, y: [-a * y[0], -a * y[1]],
        lambda buffer, a, y: (-a * y[0], 0),
        lambda buffer, a, y: [-a * y[0], np.float32(1)],
        into,
    ],
)
def test_a_slope_may_come_in_any_form(slope):
    def loss(a):
        buffer = np.zeros(2)
        return integrate.odeint(lambda y, t: slope(buffer, a, y), [1, 2], [0, 2])[-1, 0]

    assert diffmagic.grad(loss)(0.7) == pytest.approx(-2 * np.exp(-1.4))


def test_a_span_of_no_length():
    assert diffmagic.grad(lambda a: integrate.odeint(lambda y, t: -a * y, a * a, [3.0, 3.0])[-1, 0])(0.7) == 1.4


def test_a_loose_tolerance_keeps_values_and_derivatives_in_phase():
    def loss(a, **options):
        times = np.linspace(0, 15, 500)
        cycle = integrate.solve_ivp(
            lambda t, y: [a * y[0] - y[0] * y[1], y[0] * y[1] - 3 * y[1]], (0, 15), [10, 5], t_eval=times, **options
        )
        return np.mean(cycle.y**2)

    exact = (loss(1.5001, **TIGHT) - loss(1.4999, **TIGHT)) / 2e-4
    with pytest.warns(diffmagic.GradientWarning, match="drifted"):
        assert diffmagic.grad(loss)(1.5, rtol=1e-4) == pytest.approx(exact, rel=0.1)


def swing(a, end, **options):
    return integrate.solve_ivp(lambda t, y: [y[1], -a * np.sin(y[0])], (0, end), [2.5, 0], **options)


@pytest.mark.filterwarnings("error")
def test_default_tolerances_give_accurate_derivatives():
    exact = (swing(1.30001, 10, **TIGHT).y[0, -1] - swing(1.29999, 10, **TIGHT).y[0, -1]) / 2e-5
    assert diffmagic.grad(lambda a: swing(a, 10).y[0, -1])(1.3) == pytest.approx(exact, rel=1e-3)
    assert diffmagic.grad(lambda a: final(lambda t, y: -a * y, 1.0, 60))(0.3) == pytest.approx(-60 / np.e**18, rel=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: swing(a, 60).y[0, -1],
        lambda a: swing(a, 60, method="LSODA", dense_output=True).sol(59.0)[0],
        lambda a: integrate.odeint(lambda y, t: [y[1], -a * y[0]], [1, 0], [0, 60], rtol=1e-3)[-1, 0],
    ],
)
def test_a_solution_that_has_drifted_is_reported(function):
    with pytest.warns(diffmagic.GradientWarning, match="drifted"):
        diffmagic.grad(function)(1.3)


def test_a_callback_may_write_to_its_state():
    def loss(a):
        def f(y, t):
            y[0] = 1.0
            change = np.zeros(2)
            change[1] = a * y[0] - y[1]
            return change

        return integrate.odeint(f, [1.0, 0.0], [0, 1])[-1, 1]

    assert diffmagic.grad(loss)(0.7) == pytest.approx(1 - np.exp(-1))


@pytest.mark.filterwarnings("error")
def test_a_fixed_jump_close_to_a_limit_is_no_search():
    slope = diffmagic.grad(lambda a: quad(lambda x: x if x < 0.69999 else 2.0, 0, a, points=[0.69999]))(0.7)
    assert slope == pytest.approx(2)


def test_a_search_inside_an_integrand_is_reported():
    def root(x):
        low, high = 0.0, 2.0
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if middle**2 < x else (low, middle)
        return low

    with pytest.warns(diffmagic.GradientWarning, match="a search closes in"):
        diffmagic.grad(lambda a: quad(lambda x: root(a) * x + a, 0, 1))(0.7)


def test_a_constant_problem_is_solved_once():
    calls = []

    def loss(a):
        return a * integrate.solve_ivp(lambda t, y: (calls.append(t), -y)[1], (0, 1), [1.0]).nfev

    assert diffmagic.grad(loss)(0.7) == len(calls)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: quad(lambda x: a, -1, 1, weight="cauchy", wvar=0.2), "cauchy"),
        (lambda a: integrate.quad(lambda x: a * x, 0, 1)[1], "only its solution"),
        (lambda a: integrate.nquad(lambda x: a * x, [(0, 1)])[0], ""),
    ],
)
def test_what_has_no_gradient_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*{why}"):
        diffmagic.grad(lambda a: function(a) + a)(0.7)


def test_a_compiled_integrand_is_reported(nb):
    setup = """
        import ctypes
        from scipy import LowLevelCallable, integrate
        cosine, a = LowLevelCallable(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(math.cos)), 0.5
    """
    grads = nb.grad(setup, "a", "integrate.quad(cosine, 0, a)[0]")
    assert (grads.value, [finding.kind for finding in grads.findings]) == (pytest.approx(np.sin(0.5)), ["escaped"])
    assert nb.run("%%grad a\na * integrate.quad(cosine, 0, 1)[0]")["a"] == pytest.approx(np.sin(1))
