"""Operations that solve structured linear systems. Each one's rule solves the transposed system."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from diffmagic.core.op import Op, Unsupported
from diffmagic.rules.numpy._arrays import transposed
from diffmagic.rules.scipy._formulas import padded


def triangle(a: Any, lower: bool, strict: bool = False) -> Any:
    return np.where(np.tri(a.shape[-2], a.shape[-1], -1 if lower == strict else 0, dtype=bool) == lower, a, 0)


def _undefined(*arrays: Any) -> Any:
    return np.full(arrays[-1].shape, np.nan, np.result_type(*arrays))


def _triangular(a: Any, b: Any, lower: bool, unit: bool) -> Any:
    try:
        return linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)
    except np.linalg.LinAlgError:
        return _undefined(a, b)


def _triangular_rule(g: Any, out: Any, args: Any, wanted: Sequence[int], lower: bool, unit: bool) -> list[Any]:
    y = _TRIANGULAR(transposed(args[0]), g, lower=not lower, unit=unit)
    return [y if i else triangle(-y @ transposed(out), lower, unit) for i in wanted]


_TRIANGULAR = Op("solve_triangular", _triangular, joint=_triangular_rule)


def triangular(a: Any, b: Any, lower: bool, unit: bool = False) -> Any:
    """Solve with one triangle of `a`. If `unit`, its diagonal is taken to be ones."""
    return triangular(a, b[:, None], lower, unit)[..., 0] if b.ndim == 1 else _TRIANGULAR(a, b, lower=lower, unit=unit)


def shifted(x: Any, by: int) -> Any:
    """out[j] = x[j + by], or zero."""
    return padded(x, -by, by, 0)


def _banded_rule(g: Any, out: Any, args: Any, wanted: Sequence[int], below: int, above: int) -> list[Any]:
    bands = args[0]  # bands[above + d, j] is the matrix's entry (j + d, j)
    flipped = np.stack([shifted(bands[above - d], d) for d in range(-below, above + 1)])
    y = _BANDED(flipped, g, below=above, above=below)
    return [y if i else np.stack([-np.sum(shifted(y, d) * out, 1) for d in range(-above, below + 1)]) for i in wanted]


_BANDED = Op(
    "solve_banded",
    lambda bands, b, below, above: linalg.solve_banded((below, above), bands, b, check_finite=False),
    joint=_banded_rule,
)


def banded(bands: Any, b: Any, below: int, above: int) -> Any:
    """Solve along the first axis of `b`."""
    if bands.ndim != 2 or len(b) != bands.shape[1]:
        raise Unsupported("its rule takes one matrix")
    columns = np.reshape(b, (len(b), -1)) * np.ones((), bands.dtype)
    return np.reshape(_BANDED(bands, columns, below=below, above=above), b.shape)


def _sylvester(a: Any, b: Any, q: Any) -> Any:
    if not all(np.isfinite(m).all() for m in (a, b, q)):
        return _undefined(a, b, q)
    x = linalg.solve_sylvester(*(m.astype(np.result_type(a, b, q)) for m in (a, b, q)))
    solved = np.max(abs(a @ x + x @ b - q), initial=0) <= 0.01 * np.max(abs(q), initial=0)
    return x if solved else _undefined(a, b, q)  # LAPACK answers a singular equation by solving a nearby one


def _sylvester_rule(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
    y = sylvester(transposed(args[0]), transposed(args[1]), g)
    return [-y @ transposed(out) if i == 0 else -transposed(out) @ y if i == 1 else y for i in wanted]


sylvester = Op("solve_sylvester", _sylvester, joint=_sylvester_rule)
