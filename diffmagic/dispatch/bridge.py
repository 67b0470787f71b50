"""Meeting autograd: its primitives record on the tape, and its own boxes may hold traced values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import autograd.numpy  # noqa: F401  (registers its boxes)
import numpy as np
from autograd.core import SparseObject, VSpace, primitive_vjps, vspace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import Box, Node

from diffmagic.core.device import MODULES
from diffmagic.core.forms import SCALAR_LIKES, Function, Value
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Op, asarray, constant, fresh, is_live
from diffmagic.core.tape import current_tape, open_tape
from diffmagic.core.values import Array, Scalar, copied, is_traced
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.registry import home, resolve
from diffmagic.dispatch.routing import dispatch
from diffmagic.dispatch.whole import refuse


class Crossing(Node):
    """What autograd sees as a traced value's node. Made from a primitive's call, it redoes that call on the tape."""

    __slots__ = ("traced",)

    def __init__(self, value: Value, fun: Any, args: Any, kwargs: Any, argnums: Any, parents: Any) -> None:
        args = list(args)
        for i, parent in zip(argnums, parents, strict=True):
            args[i] = parent.traced
        self.traced = value if current_tape() is None else _call_primitive(fun, args, kwargs, value)

    def initialize_root(self, traced: Array | Scalar) -> None:
        self.traced = traced


def _call_primitive(primitive: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Value) -> Value:
    """Call one of autograd's primitives. Those that wrap NumPy or SciPy get our rules, and the user's keep theirs."""
    raw = primitive.fun
    if open_tape().policy.compiling and not isinstance(raw, np.ufunc) and home(raw).startswith("autograd"):
        raise refuse("autograd's own steps can't be recorded")
    if resolve(primitive) is not None:
        return dispatch(primitive, args, kwargs)
    library = home(raw).partition(".")[0]
    if isinstance(raw, np.ufunc) or library in ("numpy", "scipy"):
        return dispatch(raw, args, kwargs)
    if raw.__module__ == "autograd.builtins":  # containers, which can hold traced values as they are
        return raw(*args, **kwargs)
    nested = is_live([value, kwargs, *(arg for arg in args if not is_traced(arg))])
    if nested or primitive not in primitive_vjps:
        why = "a primitive follows only positional arguments" if nested else "this primitive has no defvjp"
        return call_foreign(answering(raw, plain(value)), (value, *args), kwargs, why)
    positions = [i for i, arg in enumerate(args) if is_traced(arg) or type(arg) in MODULES]
    fixed = [None if i in positions else constant(arg) for i, arg in enumerate(args)]
    kwargs = constant(kwargs)

    def spread(values: Sequence[Any]) -> list[Any]:
        given = dict(zip(positions, values, strict=True))
        return [given.get(i, arg) for i, arg in enumerate(fixed)]

    def rule(g: Value, out: Value, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        if type(g) is tuple:
            g = tuple(vspace(part).zeros() if each is None else each for each, part in zip(g, out, strict=True))
        with boxes():
            found = primitive_vjps[primitive](tuple(positions[i] for i in wanted), out, spread(values), kwargs)(g)
            return [
                part.mut_add(fresh(part.vs.zeros())) if type(part) is SparseObject else _own(part) for part in found
            ]

    op = Op(raw.__name__, lambda *values: raw(*spread(values), **kwargs), joint=rule, once=True)
    value = nested_map(copied, plain(value))  # it may be an argument
    return op.run(lambda *_: value, [asarray(args[i]) for i in positions])


def _own(adjoint: Value) -> Value:
    """A user's rule may return a buffer that it will use again."""
    return adjoint.copy() if type(adjoint) in MODULES else adjoint


def _box(fallback: Function) -> Any:
    def make(value: Value, trace: int, node: object) -> Value:
        return node.traced if type(node) is Crossing else fallback(value, trace, node)

    return make


@contextmanager
def boxes() -> Iterator[None]:
    """While this is open, a primitive called on a traced value returns one."""
    before, add_in_place = dict(Box.type_mappings), VSpace._mut_add
    VSpace._mut_add = VSpace._add  # its plain buffers can't take traced values
    for kind in {*before, *SCALAR_LIKES, *MODULES, Array, Scalar}:
        Box.type_mappings[kind] = _box(before.get(kind, ArrayBox))
    try:
        yield
    finally:
        VSpace._mut_add = add_in_place
        for kind in {*SCALAR_LIKES, *MODULES, Array, Scalar} - set(before):
            Box.type_mappings.pop(kind, None)
        Box.type_mappings.update(before)


Box.types.update([Array, Scalar])
# Every trace of autograd's is inside ours, and its levels start at zero. A value from a finished run has none.
for _tracer in (Array, Scalar):
    _tracer._trace = property(lambda self: -0.5 if self._tape is current_tape() else -2)  # type: ignore[union-attr]
    _tracer._node = property(Crossing.new_root)  # type: ignore[union-attr]
