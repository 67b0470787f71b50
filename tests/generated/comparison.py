"""A cell under the magic, compared with plain Python."""

import contextlib
import itertools
import sys
import types
import warnings

import numpy as np

from tests.budget import recomputing
from tests.compiler.loops import as_loops
from tests.generated.cells import PARAMETERS, SETUP, fresh, run
from tests.notebook import Notebook, kinds

_STEP = 1e-6
_LEAVES = ("a", "b", "w", "M", "v", "ps[0]", "ps[1]")


def check_eager(cell):
    """Returns whether the cell was smooth enough for its gradient to be compared."""
    with Notebook() as nb, _interleaved():
        return _compare_gradient(_first_run(nb, cell, "")[0], cell, _point(), earlier_runs=0)


def check_replay(cell):
    """Returns whether a replay's gradient was compared: a cell may run eagerly, or have a kink."""
    looping = (contextlib.nullcontext, as_loops, lambda: as_loops(1))[len(cell) % 3]
    with Notebook() as nb, _interleaved(), looping():
        _, left = _first_run(nb, cell, "--compile --function replayed")
        nb["replayed"].grad()
        compared = False
        for distance in (1e-3, 0.2):  # the first keeps most branches, and the second changes some
            rng = np.random.default_rng(1)
            point = {leaf: _moved(x, distance * rng.normal(size=np.shape(x))) for leaf, x in _point().items()}
            result = nb["replayed"].grad(**_by_name(point))
            tolerance = 1e-4 if "single" in cell else 1e-9
            np.testing.assert_allclose(result.value, _loss(cell, point, 1, np.float32), tolerance, tolerance)
            compared |= _compare_gradient(result, cell, point, 1) and "eager" not in kinds(result, "note")
            _compare_variables(nb, left)
        return compared


def check_recomputed(cell):
    """Returns whether values were computed again. The budget goes by the cell's length, so that cells differ in it."""
    kept = _derivatives(cell)
    with recomputing((1, 5000, 30_000)[len(cell) % 3], (2, 1024)[len(cell) % 2]) as recomputed:
        found = _derivatives(cell)
    tolerance = 2e-3 if "single" in cell else 1e-8
    assert list(found) == list(kept)
    for what, want in kept.items():
        if isinstance(want, list) or want is None:
            assert found[what] == want, f"{what}: {found[what]}, not {want}"
        else:
            np.testing.assert_allclose(
                found[what], want, tolerance, tolerance * (1 + np.max(abs(want), initial=0)), err_msg=what
            )
    return bool(recomputed)


def _derivatives(cell):
    """The gradient with its findings and lines, a product with the Hessian, and a Jacobian by the forward sweep."""
    with Notebook() as nb, _interleaved(), warnings.catch_warnings(action="ignore"):
        result, _ = _first_run(nb, cell, "--lines --function f")
        found = {**result, "findings": [(x.kind, x.params, x.line) for x in result.findings]}
        for number, _, probes in result._details.lines:
            found |= {f"line {number}, {probe.label}": probe.gradient for probe in probes}
        found["product"] = nb["f"].hvp(np.cos(np.arange(nb["f"].x0.size)))
        statements, _, loss = cell.rpartition("\n")
        tall = nb.grad(SETUP, "a b w M ps --jacobian", f"{statements}\n({loss}) * np.ones(15)")
        for leaf, block in tall.items():
            if block is not None and result[leaf] is not None:
                tolerance = 2e-3 if "single" in cell else 1e-8
                np.testing.assert_allclose(block[7], result[leaf], tolerance, tolerance, err_msg=f"column {leaf}")
        return found | {f"Jacobian of {leaf}": block for leaf, block in tall.items()}


@contextlib.contextmanager
def _interleaved():
    """At Python's usual interval, each short thread would end before the next began."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _first_run(nb, cell, flags):
    nb.grad(SETUP, f"{' '.join(PARAMETERS)} --quiet {flags}", cell)
    result, left = nb["grads"], fresh()
    _assert_same(result.value, run(cell, left), "the loss")
    _compare_variables(nb, left)
    return result, left


def _compare_variables(nb, left):
    arrays = []
    for name in sorted(left):
        if not name.startswith("_"):
            arrays += _assert_same(nb[name], left[name], name)
    for (first, got, want), (second, other_got, other_want) in itertools.combinations(arrays, 2):
        assert np.may_share_memory(got, other_got) == np.may_share_memory(want, other_want), (
            f"{first} and {second} differ in whether they share memory"
        )


def _assert_same(got, want, path):
    """Types and bits are equal, all the way down. Returns the pairs of arrays that were met."""
    assert type(got) is type(want), f"{path} is a {type(got).__name__}, not a {type(want).__name__}"
    if isinstance(want, np.ndarray | np.generic | float | int):
        x, y = np.asarray(got), np.asarray(want)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()), f"{path} is {got!r}, not {want!r}"
        assert x.flags.writeable == y.flags.writeable, f"{path} differs in whether it can be written"
        return [(path, got, want)] if isinstance(want, np.ndarray) else []
    got, want = _contents(got), _contents(want)
    assert list(got) == list(want), f"{path} holds {list(got)}, not {list(want)}"
    return [pair for key in want for pair in _assert_same(got[key], want[key], f"{path}[{key!r}]")]


def _contents(value):
    if isinstance(value, types.FunctionType):
        held = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {"defaults": value.__defaults__} | {name: cell.cell_contents for name, cell in held}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return vars(value) if isinstance(value, types.SimpleNamespace) else value if isinstance(value, dict) else {}


def _point():
    namespace = fresh()
    return {leaf: eval(leaf, namespace) for leaf in _LEAVES}


def _moved(x, by):
    return x + by if np.ndim(x) else type(x)(x + by)


def _by_name(point):
    return {name: [point["ps[0]"], point["ps[1]"]] if name == "ps" else point[name] for name in PARAMETERS}


def _loss(cell, point, earlier_runs, single):
    """The plain loss at a point, from the state that the earlier runs leave."""
    namespace = fresh()
    for _ in range(earlier_runs):
        run(cell, namespace)
    namespace.update(_by_name(point), single=single)
    return run(cell, namespace)


def _compare_gradient(result, cell, point, earlier_runs):
    """Along a random direction in each leaf. The differences are taken in doubles, where float32 would be noise."""
    rng = np.random.default_rng(0)
    tolerance = 2e-3 if "single" in cell else 1e-5
    centre = _loss(cell, point, earlier_runs, np.float64)
    smooth = True
    for leaf, x in point.items():
        way = rng.normal(size=np.shape(x))
        far_left, left, right, far_right = (
            _loss(cell, point | {leaf: _moved(x, k * _STEP * way)}, earlier_runs, np.float64) for k in (-2, -1, 1, 2)
        )
        # One-sided differences of second order. They disagree at a kink, even where central ones of any step agree.
        above, below = (4 * right - far_right - 3 * centre), (3 * centre - 4 * left + far_left)
        want = (right - left) / (2 * _STEP)
        if not abs(above - below) / (2 * _STEP) < 2e-6 * (1 + abs(want)):
            smooth = False
            continue
        got = 0 if result[leaf] is None else np.sum(result[leaf] * way)
        assert abs(got - want) < tolerance * (1 + abs(want)), (
            f"the slope for {leaf} is {got}, not {want}; warnings: {kinds(result)}"
        )
    return smooth
