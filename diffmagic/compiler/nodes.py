"""One turn of a loop as nodes: values that are assigned once, of a few kinds.

| Kind | Inputs | Data |
|---|---|---|
| input | | none, or the place of a constant that differs from turn to turn |
| constant | | its value |
| map | its arguments | the name of an elementwise operation |
| product | its factors | the letters of each and of the result, as in `einsum`. One factor gives a sum or a view |
| extreme | an array | "maximum" or "minimum", and the letters of the array and of the result |
| solve | a small matrix, the right-hand sides | |
| read | an array | a `Window` |
| write | a value, and the array before it unless all of that is replaced | a `Window`, and whether it adds |
| call | its arguments | how many results it has, if several; or `RULE` |
| part | a call that has several results | which |
| guard | a value, and what it was | the position of its step |
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.windows import Window
from diffmagic.core import device
from diffmagic.core.forms import FLOAT64, Form, Kind, form_of, like
from diffmagic.core.op import COPY, Op
from diffmagic.core.tape import Step
from diffmagic.dispatch.registry import resolve
from diffmagic.rules.numpy.elementwise import WHERE

Letters = tuple[Hashable, ...]  # an axis of length 1 has a letter that no other axis has


class Origin(NamedTuple):
    """Whose rules a node has. `reads` has a bit for each of (out, *inputs) that they read."""

    op: Op
    reads: int = -1
    step: Step | None = None


class Node:
    """`function` computes it from arrays, where kernels can't. Without an `origin`, a map or a call has no rules."""

    __slots__ = ("data", "dtype", "form", "function", "inputs", "kind", "origin", "parts", "shape", "size")

    def __init__(self, kind: str, inputs: Sequence["Node"], form: Form, data: Any, function: Any = None) -> None:
        self.kind, self.inputs, self.form, self.data, self.function = kind, inputs, form, data, function
        self.shape, self.dtype, self.size = form.shape, form.dtype, math.prod(form.shape)
        self.origin: Origin | None = None
        self.parts: Sequence[Node] = ()


NOTHING = Form(type(None), (), FLOAT64)  # of a guard, or of a call with several results
RULE = "rule"
_COPYING = Origin(COPY, 0)
_ON_TRUTHS = {np.multiply: np.bitwise_and, np.add: np.bitwise_or}


def gradient_form(form: Form) -> Form:
    return (
        form if form.type in device.MODULES and form.dtype.kind in "fc" else derived(form.shape, _inexact(form), form)
    )


def _inexact(form: Form) -> np.dtype:
    return form.dtype if form.dtype.kind in "fc" else FLOAT64


def derived(shape: tuple[int, ...], dtype: np.dtype, *sources: Form) -> Form:
    """The form of a value that is computed from others."""
    kind, order = np.ndarray if shape else dtype.type, None
    for source in sources:
        kind = kind if device.MODULES.get(source.type, np) is np else source.type
        order = order or (source.order if source.shape == shape else None)
    return Form(kind, shape, dtype, order)


def letters(shape: tuple[int, ...], rank: int | None = None) -> Letters:
    """Numbers for the axes, as they are when broadcast to `rank` axes."""
    first = 0 if rank is None else rank - len(shape)
    return tuple([object() if n == 1 else axis for axis, n in enumerate(shape, first)])


@functools.lru_cache(1024)
def _result_dtype(ufunc: Any, *kinds: Any) -> np.dtype:
    if ufunc is np.where:
        return np.result_type(*(kind(0) if isinstance(kind, type) else kind for kind in kinds[1:]))
    found: np.dtype = ufunc.resolve_dtypes((*kinds, None))[-1]
    return found


def _converted(dtype: np.dtype, x: Any) -> Any:
    return (x if dtype.kind == "c" else np.real(x)) * dtype.type(1)


class Graph:
    """Makes nodes, and lists them in order. What has been computed once isn't computed again."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._known: dict[Any, Node] = {}

    def add(self, kind: str, inputs: Sequence[Node], form: Form, data: Any = None, function: Any = None) -> Node:
        self.nodes.append(node := Node(kind, inputs, form, data, function))
        return node

    def constant(self, value: Any) -> Node:
        value = as_constant(value)
        key = id(value) if type(value) in device.MODULES else (type(value), value, not value and repr(value))
        if key not in self._known:
            self._known[key] = self.add("constant", (), form_of(value), value)  # type: ignore[arg-type]
        return self._known[key]

    def zeros(self, form: Form) -> Node:
        return self.broadcast(self.constant(form.dtype.type(0)), form)

    def map(self, name: str, function: Any, inputs: Sequence[Node], form: Form, origin: Origin | None) -> Node:
        key = name, form, origin and origin.op, *inputs
        if key not in self._known:
            self._known[key] = self.add("map", inputs, form, name, function)
            self._known[key].origin = origin
        return self._known[key]

    def apply(self, ufunc: Any, *args: Any) -> Node:
        """A ufunc, or `np.where`, on nodes and constants."""
        inputs = [arg if type(arg) is Node else self.constant(arg) for arg in args]
        forms = [each.form for each in inputs]
        dtype = _result_dtype(ufunc, *[form.type if form.type in (float, int) else form.dtype for form in forms])
        ufunc = _ON_TRUTHS.get(ufunc, ufunc) if dtype.kind == "b" else ufunc
        shapes = {form.shape for form in forms if form.shape}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else ()
        op = WHERE if ufunc is np.where else getattr(resolve(ufunc), "op", None)
        origin = Origin(op) if op is not None and op.kind is Kind.SMOOTH else None
        return self.map(ufunc.__name__, ufunc, inputs, derived(shape, dtype, *forms), origin)

    def cast(self, node: Node, dtype: np.dtype) -> Node:
        """To a real dtype, that is its real part."""
        if node.dtype == dtype:
            return node
        form = derived(node.shape, dtype, node.form)
        return self.map("copy", functools.partial(_converted, dtype), [node], form, _COPYING)

    def product(self, factors: Sequence[Node], terms: Sequence[Letters], result: Letters, form: Form) -> Node:
        """A letter that only the result has is broadcast."""
        known = {letter for term in terms for letter in term}
        axes = [(letter, n) for letter, n in zip(result, form.shape, strict=True) if letter in known or n == 1]
        if len(axes) < len(result) and not is_view(factors, terms, result):
            result, own, shape = result, tuple([letter for letter, _ in axes]), tuple([n for _, n in axes])
            factors, terms = [self.product(factors, terms, own, derived(shape, form.dtype, form))], [own]
        if is_view(factors, terms, result):
            factors = [self.cast(factors[0], form.dtype)]
        return self.add("product", factors, form, (terms, result))

    def broadcast(self, node: Node, form: Form) -> Node:
        """With this form, by summing or repeating over axes as the two shapes broadcast, and by a cast."""
        if node.shape == form.shape:
            return self.cast(node, form.dtype)
        node = self.cast(node, form.dtype) if node.dtype.kind != form.dtype.kind else node
        rank = max(len(node.shape), len(form.shape))
        return self.product([node], [letters(node.shape, rank)], letters(form.shape, rank), form)

    def read(self, array: Node, window: Window, form: Form | None = None) -> Node:
        return self.add("read", [array], form or derived(window.shape, np.dtype(window.kind), array.form), window)

    def write(self, value: Node, before: Node | None, window: Window, form: Form, add: bool | None = False) -> Node:
        """`add` is None for entries that nothing has written before."""
        return self.add("write", [value] if before is None else [value, before], form, (window, add))

    def call(self, function: Callable[..., Any], inputs: Sequence[Node], forms: Sequence[Form]) -> Sequence[Node]:
        """The results of a function that runs a rule."""
        call = self.add("call", inputs, NOTHING, RULE, function)
        call.parts = [self.add("part", [call], form, i) for i, form in enumerate(forms)]
        return call.parts


def is_view(factors: Sequence[Node], terms: Sequence[Letters], result: Letters) -> bool:
    """Whether a product neither multiplies nor sums."""
    return len(factors) == 1 and all(x in result or n == 1 for x, n in zip(terms[0], factors[0].shape, strict=True))


def as_constant(value: Any) -> Any:
    if type(value) is float:
        return value
    if type(value) is int and abs(value) >= 2**63:
        return float(value)
    return np.asarray(value) if type(value) is np.memmap or like(value) is None else value
