"""Functions that are constant between jumps, and those that only look at an array's shape."""

from typing import Any

import numpy as np

from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import asarray, constant, decide, fresh
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import flat, implements, method

PIECEWISE = """
    all any argmax argmin argpartition argsort argwhere array_equal array_equiv bitwise_and bitwise_count bitwise_or
    bitwise_xor digitize equal flatnonzero gcd invert iscomplex isfinite isin isinf isnan isneginf isposinf isreal lcm
    left_shift lexsort logical_and logical_not logical_or logical_xor nanargmax nanargmin nonzero not_equal packbits
    ravel_multi_index right_shift searchsorted signbit spacing unpackbits unravel_index
"""
SWITCHES = """
    allclose around ceil fix floor floor_divide greater greater_equal isclose less less_equal rint round trunc
"""
SHAPE_ONLY = """
    can_cast common_type diag_indices_from empty_like iscomplexobj isrealobj isscalar iterable may_share_memory
    min_scalar_type ndim ones_like result_type shape shares_memory size tril_indices_from triu_indices_from zeros_like
"""

flat(*(getattr(np, name) for name in PIECEWISE.split()), np.linalg.matrix_rank, method("is_integer"))
flat(*(getattr(np, name) for name in SWITCHES.split()), switch=True)


@implements(np.count_nonzero, replayable=True)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As a sum it stays on the tape, so that a count which moves can be told."""
    a = asarray(a)
    found = np.sum(a if np.result_type(plain(a)).kind == "b" else np.not_equal(a, 0), axis, keepdims=keepdims)
    return tie(found, np.count_nonzero(plain(a), constant(axis), keepdims=keepdims), exact=True)


def _option(value: Any) -> Any:
    """A whole number that the run has computed may be a shape or an offset."""
    return nested_map(lambda item: decide(item) if isinstance(item, int | np.integer) else plain(item), value)


def _shape_only(func: Any) -> None:
    @implements(func, always=True, replayable=True)
    def look(*args: Any, **kwargs: Any) -> Any:
        return nested_map(
            fresh, func(*plain(args[:1]), *map(_option, args[1:]), **{k: _option(v) for k, v in kwargs.items()})
        )


for _name in SHAPE_ONLY.split():
    _shape_only(getattr(np, _name))
