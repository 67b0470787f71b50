"""The words of each kind of finding, and that its remedy works."""

import re
import textwrap

import numpy as np
import pytest

from tests.notebook import kinds
from tests.rules.tester import dropping_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SETUP = """
import decimal, scipy.special
from diffmagic import blackbox, stop_gradient
a, n, zero, w = 0.3, 3, 0.0, np.array([0.0, 1.0])
rng = np.random.default_rng(0)
def pick(θ, choices):
    return choices[math.floor(θ * len(choices))]
def precise(x):
    return float(decimal.Decimal(x).exp())
"""


def shown(finding):
    return re.sub(r"In\[\d+\]", "In[_]", str(finding))


def test_the_whole_text(nb):
    grads = nb.grad(SETUP, "a", "total = 0\nfor _ in range(3):\n    total += pick(a, [1, 2])\ntotal")
    assert list(map(shown, grads.findings)) == [
        textwrap.dedent("""\
        warning: no gradient for a (discrete)
          Cell In[_], line 6, in pick
          6 |     return choices[math.floor(θ * len(choices))]
            |                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^ flat between its steps
          called from Cell In[_], line 4
          help: for the slope of a smoothed loss, add --estimator smooth (and --bounds a=LOW:HIGH if a has a
                valid range)""")
    ]


# The parameter and the cell; the first line of the finding, the marked source and the label; the remedy's flags and cell.
KINDS = [
    ("a", "2.0 * n", "warning: no gradient for a (unused)", None, "the loss doesn't depend on it", "", "n * a"),
    ("a", "pick(a, [1, 2, 3])", "warning: no gradient for a (discrete)", "math.floor(θ * len(choices))", "flat between its steps", "--estimator smooth --bounds a=0:0.99", None),
    ("n", "len(range(n))", "warning: no gradient for n (integer)", "range(n)", "only counts, indexes or compares", "--estimator smooth", None),
    ("a", "rng.binomial(3, a) + a", "warning: the gradient for a leaves out a random draw (sampled)", "rng.binomial(3, a)", "change its odds", "--estimator exact", None),
    ("a", "1.0 * (rng.random() < a)", "warning: the gradient for a leaves out a random draw (sampled)", "rng.random() < a", "change its odds", "--estimator score --samples 50", None),
    ("a", "a + precise(a)", "warning: the gradient for a is incomplete (escaped)", "decimal.Decimal(x)", "can't be followed through Decimal", "--check", "a + blackbox(precise)(a)"),
    ("a", "np.maximum(a - 1, 0)", "warning: the gradient for a is zero (zero)", "np.maximum(a - 1, 0)", "maximum has zero slope", "", "np.logaddexp(a - 1, 0)"),
    ("a", "a - a", "warning: the gradient for a is zero (zero)", None, "contributions cancel", "", "a + a"),
    ("w", "np.sqrt(w).sum()", "warning: the gradient for w is not finite (nonfinite)", "np.sqrt(w)", "slope of sqrt is infinite", "", "np.sqrt(w + 1e-12).sum()"),
    ("a", "1 + np.log(a - 1) * 2", "warning: the loss is not finite, so the gradient for a has no meaning (nonfinite)", "np.log(a - 1)", "log gave the first NaN", "", "np.log(np.clip(a - 1, 1e-9, None)) + a"),
    ("a", "np.sum(a * np.array([1, np.nan]))", "warning: the loss is not finite, so the gradient for a has no meaning (nonfinite)", "a * np.array([1, np.nan])", "already holds NaN", "", "np.nansum(a * np.array([1, np.nan]))"),
    ("zero", "zero + (1 if zero == 0 else np.exp(zero))", "warning: the gradient for zero is that of a special case (kink)", "zero == 0", "only at exactly this value", "", "zero + np.exp(zero)"),
    ("zero", "zero + np.linalg.norm([zero])", "note: a convention decided the gradient for zero (kink)", "np.linalg.norm([zero])", "no slope at zero", "", "zero + np.sqrt(zero**2 + 1e-12)"),
    ("w", "np.maximum(w, 0).sum()", "note: a convention decided the gradient for w (kink)", "np.maximum(w, 0)", "exactly at a corner", "", "np.maximum(w + 1e-9, 0).sum()"),
    ("a", "stop_gradient(a) * 2", "note: no gradient for a (stopped)", "stop_gradient(a)", "every path is cut", "", "a * 2"),
    ("a", "scipy.special.jv(a, 2.0)", "note: part of the gradient for a comes from finite differences (numeric)", "scipy.special.jv(a, 2.0)", "jv has no rule", "", "scipy.special.jv(2.0, a)"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "body", "head", "marked", "label", "flags", "mended"), KINDS)
def test_kind_and_remedy(nb, name, body, head, marked, label, flags, mended):
    (finding,) = nb.grad(SETUP, name, body).findings
    assert str(finding).splitlines()[0] == head
    assert label in str(finding)
    span = finding._spans[0] if finding._spans else None
    assert (span and span.source[span.start : span.end]) == marked
    assert " ".join(flags.split()[:2]) in finding.hint or flags == "--check"
    grads = nb.run(f"%%grad {name} {flags}\n{mended or body}")
    assert [f for f in grads.findings if f.kind == finding.kind or f.severity == "warning"] == []
    assert np.any(grads[name]) and np.isfinite(grads[name]).all()


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("np.sum(np.where(w > 0, np.log(w), 2 * w))", [2, 1]),
        ("np.sum(np.sqrt(w)[1:]) + w[0]", [1, 0.5]),
        ("np.sum(np.sqrt(np.maximum(w - 0.75, 0)))", [0, 1]),
        ("np.sum((np.array([[1, np.nan], [2, 3]]) @ w)[1:] ** 2)", [12, 18]),
        ("np.nansum((w - [np.nan, 3]) ** 2)", [0, -4]),
        ("np.sum(1 / (1 + np.exp(1000 - 1000 * w)))", [0, 250]),
        ("np.prod(w)", [1, 0]),
        ("np.sum(np.sqrt((w[:, None] - w) ** 2))", [-2, 2]),
        ("np.sum(np.sqrt(w[:, None] ** 2 + w ** 2 - 2 * np.outer(w, w)))", [-2, 2]),
        ("d = np.sqrt(np.einsum('i,i->i', w, w))\nd[0] = w[0]\nd.sum()", [1, 1]),
        ("d = abs(w[:, None] - w)\nnp.sum(np.where(d != 0, 1 / d, 0))", [2, -2]),
        ("np.sum(w * (w == w.max()))", [0, 1]),
        ("x = np.exp(w)\nif x[0] > 0.5:\n    print(int(x[1]), f'{x[0]:.2f}')\nx[0]", [1, 0]),
    ],
)
def test_right_without_alarm(nb, body, expected, large):
    nb.run(SETUP)
    with dropping_values() if large else np.errstate():
        grads = nb.run(f"%%grad w\n{body}")
    assert kinds(grads) == []
    np.testing.assert_allclose(grads["w"], expected)


@pytest.mark.parametrize(
    "body",
    [
        "np.sum(np.sqrt(w) ** 2)",
        "s = np.sqrt(w)\ns @ s",
        "np.sum(1 / (1 / w))",
        "np.sum(np.exp(np.log(w)))",
        "np.sum(np.cbrt(w ** 3))",
    ],
)
def test_zero_times_infinity_is_never_a_silent_zero(nb, body):
    grads = nb.grad(SETUP, "w", body)
    assert kinds(grads) == ["nonfinite"]
    assert not np.isfinite(grads["w"][0])
    assert grads["w"][1] == pytest.approx(1)


def test_only_the_affected_parameters_are_named(nb):
    grads = nb.grad(SETUP, "a w zero", "a + np.sqrt(w[1]) + np.sqrt(zero)")
    assert [(f.kind, f.params) for f in grads.findings] == [("nonfinite", ("zero",))]


def test_an_escape_that_does_not_come_back_is_harmless(nb):
    grads = nb.grad(SETUP + "import ctypes", "a", "print(ctypes.c_double(a).value)\nseen = rng.poisson(a, 3)\na * a")
    assert grads.findings == ()


def test_many_draws_suggest_samples(nb):
    (finding,) = nb.grad(SETUP, "a", "sum(rng.random() < a for _ in range(2500)) / 2500").findings
    assert "--samples N" in finding.hint


def test_draws_are_those_of_the_plain_run(nb):
    body = """
        random.seed(1); np.random.seed(1); rng = np.random.default_rng(1); v = w * a; items = [a, 2, 3]
        rng.shuffle(v); random.shuffle(items)
        seen = [rng.normal(a, 2, 3), np.random.normal(a), np.random.uniform(0, a), rng.choice(v), v, items,
                rng.choice(["x", "y"], p=[a, 1 - a]), rng.choice(5, 2, False), np.random.permutation(4), rng.beta(a, 1),
                random.gauss(a, 1), random.choices("ab", [a, 1], k=3), random.randint(1, 9), random.sample(items, 2),
                random.choice(items), rng.integers(9), np.random.randn(), rng.random(), np.random.rand(), random.random()]
        a
    """
    nb.run(SETUP + "import random")
    nb.run(body)
    expected = repr(nb["seen"])
    nb.grad("", "a", body)
    assert repr(nb["seen"]) == expected


def test_lines_count_as_in_the_editor(nb):
    nb.run("\n\n\na = 0.5\ndef f(x):\n    return round(x)")
    (finding,) = nb.run("\n\n%%grad a\n\n# a comment\nf(a)").findings
    assert [span.line for span in finding._spans] == [5, 5]


@pytest.mark.parametrize(
    ("setup", "body", "kind"),
    [
        ("", "np.mean(a * np.exp(rng.normal(size=50)) > 0.3)", "sampled"),
        ("", "np.searchsorted(np.cumsum([a, 1]), rng.random() * (a + 1))", "sampled"),
        ("", "(1.0 if rng.random() * (a + 1) < a else 0.0)", "sampled"),
        ("hidden = w.view(np.matrix)", "hidden.sum()", "escaped"),
        ("hidden = (x * x for x in w)", "sum(hidden)", "escaped"),
        ("", "low, high = 0.0, 1.0\nfor _ in range(50):\n    mid = (low + high) / 2\n    low, high = (mid, high) if mid * mid < a else (low, mid)\nmid", "escaped"),
        ("", "p = np.poly1d([1.0, 2.0])\np[0] = a\np(1.0)", "escaped"),
        ("", "w[np.nonzero(w)].sum()", "kink"),
        ("", "(0.0 if np.linalg.norm(w[:1]) < 1e-12 else w[0])", "kink"),
    ],
)  # fmt: skip
def test_one_lost_path_of_two_is_reported(nb, setup, body, kind):
    assert kinds(
        nb.grad(SETUP + setup, "a w" + " --constant hidden" * ("for x in w" in setup), f"{body} + a + w.sum()")
    ) == [kind]


@pytest.mark.parametrize("use", ["np.where(z > 0, z, 0)", "z * (z > 0)", "np.sort(z)[3:]", "[x for x in z if x > 0]"])
def test_a_mask_over_noisy_values_is_no_draw(nb, use):
    assert kinds(nb.grad(SETUP, "a", f"z = rng.normal(a, 1, 20)\nnp.sum({use})")) == []
