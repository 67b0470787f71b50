"""Finite differences state the digits that they have, and warn when those are few or the function is noisy."""

import math
import re
import warnings
from decimal import Decimal

import numpy as np
import pytest
from scipy import integrate, optimize, special

import diffmagic
from tests.notebook import kinds


def bisection(x, tolerance):
    low, high = 0.0, 4.0
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (middle, high) if middle**2 < x else (low, middle)
    return low


def minimum(x, method):
    return optimize.minimize(lambda z: np.exp(z[0]) - x * z[0], [0.1], method=method).x[0]


def jitter(x, size):
    return math.sin(x) + size * np.random.default_rng(np.float64(x).view(np.uint64)).normal()


def bounded(x):
    assert x < 1.001
    return jitter(x, 1e-7)


NOISY = {
    "single precision": (lambda x: float(np.sin(np.float32(x))), 1.3, math.cos(1.3)),
    "four decimals": (lambda x: round(math.exp(x), 4), 1.3, math.exp(1.3)),
    "six digits of text": (lambda x: float(f"{math.exp(x):g}"), 1.3, math.exp(1.3)),
    "loose bisection": (lambda x: bisection(x, 1e-4), 1.3, 0.5 / 1.3**0.5),
    "Nelder-Mead": (lambda x: minimum(x, "Nelder-Mead"), 1.3, 1 / 1.3),
    "BFGS without a gradient": (lambda x: minimum(x, "BFGS"), 1.3, 1 / 1.3),
    "faint noise": (lambda x: jitter(x, 1e-8), 1.3, math.cos(1.3)),
    "loud noise": (lambda x: jitter(x, 1e-4), 1.3, math.cos(1.3)),
    "noise at zero": (lambda x: jitter(x, 1e-6), 0.0, 1),
    "noise near a bound": (bounded, 1.0, math.cos(1)),
}
EXACT = {
    "decimal": (lambda x: float(Decimal(x).ln()), 1.3, 1 / 1.3),
    "tight bisection": (lambda x: bisection(x, 1e-14), 1.3, 0.5 / 1.3**0.5),
    "brentq": (lambda x: optimize.brentq(lambda z: z**3 - x, 0, 3), 1.3, 1.3 ** (-2 / 3) / 3),
    "quad": (lambda x: integrate.quad(lambda t: math.exp(-t * t), 0, x)[0], 1.3, math.exp(-1.69)),
    "quick wave": (lambda x: math.sin(1e4 * x), 1.3, 1e4 * math.cos(1.3e4)),
    "large offset": (lambda x: 1e8 + math.sin(x), 1.3, math.cos(1.3)),
    "tiny input": (lambda x: math.exp(x), 1e-12, 1),
    "tiny scale": (lambda x: math.log(x), 1e-12, 1e12),
    "corner nearby": (lambda x: abs(x - 1.3) + x * x, 1.30001, 3.60002),
    "flat beside a ramp": (lambda x: max(x - 1.301, 0.0), 1.3, 0),
    "stationary": (lambda x: math.cos(x - 1.3), 1.3, 0),
    "nearly stationary": (lambda x: math.cos(x - 1.3), 1.3 + 1e-9, -1e-9),
    "narrow peak": (lambda x: math.exp(-(((x - 1.3) / 1e-4) ** 2)), 1.3001, -2e4 / math.e),
}


def differentiate(f, x):
    x = np.array(x)
    with warnings.catch_warnings(action="ignore"):
        found = diffmagic.gradient(lambda: f(x[()]), {"x": x})
    (note,) = (finding for finding in found.findings if finding.kind == "numeric")
    stated = re.search(r"agree to (\d+) digit", note.hint)
    return found["x"], stated and int(stated[1]), set(kinds(found)) - {"zero"}


@pytest.mark.parametrize("name", NOISY)
def test_noisy(name):
    f, x, slope = NOISY[name]
    found, digits, warned = differentiate(diffmagic.blackbox(f), x)
    assert warned == {"escaped"}
    assert found == pytest.approx(slope, min(0.05, 2 * 10.0**-digits))


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    f, x, slope = EXACT[name]
    found, digits, warned = differentiate(diffmagic.blackbox(f), x)
    assert not warned
    assert found == pytest.approx(slope, 1e-5, 1e-10)
    assert not slope or found == pytest.approx(slope, 2 * 10.0**-digits)


def test_a_jump_has_no_slope():
    found, _, warned = differentiate(diffmagic.blackbox(lambda x: float(x > 1.3)), 1.3)
    assert np.isnan(found)
    assert warned == {"nonfinite"}


def test_a_library_call_states_its_digits():
    _, digits, warned = differentiate(lambda x: special.jv(x, 2.0), 1.3)
    assert digits >= 8
    assert not warned


def test_a_smooth_function_takes_four_calls():
    calls = []
    differentiate(diffmagic.blackbox(lambda x: calls.append(x) or math.sin(x)), 1.3)
    assert len(calls) == 1 + 4


@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_a_function_that_skips_gaps(gap):
    mean, x = diffmagic.blackbox(lambda x: x[np.isfinite(x)].mean()), np.array([1.0, gap, 2.0])
    found = diffmagic.gradient(lambda: mean(x), {"x": x})
    assert found["x"] == pytest.approx([0.5, 0, 0.5]) and not kinds(found)


def test_a_gap_isnt_filled_for_a_function_that_also_passes_it_on():
    centre, x = diffmagic.blackbox(lambda x: x - np.nanmean(x)), np.array([1.0, np.nan, 2.0])
    found = diffmagic.gradient(lambda: centre(x)[0], {"x": x})
    assert found["x"] == pytest.approx([0.5, 0, -0.5]) and not kinds(found)
