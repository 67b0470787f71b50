"""The nodes that stand for one step. A step that kernels lack becomes a call of its own function."""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from diffmagic.compiler.nodes import NOTHING, Graph, Letters, Node, Origin, derived, letters
from diffmagic.compiler.operations import FORMULAS, READABLE
from diffmagic.compiler.places import fresh
from diffmagic.compiler.windows import at_offsets, window
from diffmagic.core import device
from diffmagic.core.forms import FLOAT64, Form
from diffmagic.core.op import ASSEMBLE, COPY, MOVE, STOP, Op
from diffmagic.dispatch.formulas import CAST
from diffmagic.dispatch.protocols import OPERATORS

_PYTHONS: dict[Any, Any] = {ufunc: operator for operator, ufunc in OPERATORS.items()}
_REDUCING = {"shape", "axis", "dtype", "keepdims"}  # the options of a reduction that kernels have
_COPIES = (COPY.forward, CAST.forward, MOVE.forward)
_MOST_UNKNOWNS = 24  # of a linear system that is solved quicker than LAPACK is called


def expanded(graph: Graph, op: Op, options: Any, inputs: list[Node], form: Form, origin: Origin | None) -> Node:
    """`origin` is None if no derivative passes through the step."""
    function = functools.partial(op.forward, **options) if options else op.forward
    if form.type is int:  # Python's whole numbers don't wrap around
        function = _PYTHONS.get(function, function)
    if op.forward in _COPIES:
        if inputs[0].form == form and op is not STOP:
            return inputs[0]
        if inputs[0].shape == form.shape:
            return graph.map("copy", function, inputs, form, origin and Origin(COPY, 0, origin.step))
    known = op.name in FORMULAS or type(op.forward) is np.ufunc
    if known and op.elementwise and op.joint is None and not options and form is not NOTHING:
        return graph.map(op.name, function, inputs, form, origin)
    found = _linear(graph, op, options or {}, inputs, form, function) if op.replayable else None
    if found is None and op.forward in (np.linalg.solve, np.linalg.inv):
        found = _solved(graph, inputs, form)
    if found is None:
        found = graph.add("call", inputs, form, None, function)
        found.origin = origin
    return found


def _linear(graph: Graph, op: Op, options: Any, inputs: list[Node], form: Form, function: Any) -> Node | None:
    if op is ASSEMBLE or "ends" in options:
        return _assembled(graph, inputs, form, options)
    if op.moves is not None:
        return _moved(graph, inputs, form, function, *op.moves)
    if op.forward is np.roll:
        return _rolled(graph, inputs[0], form, **options)
    if op.name in ("sum", "mean", "max", "min") and set(options) <= _REDUCING:
        return _reduced(graph, op.name, inputs[0], form, options["axis"], function)
    if op.name in ("matmul", "einsum") and form.dtype.char in "dfDF":
        terms, result = (options["terms"], options["result"]) if options else _matmul_letters(*inputs)
        if all(len(set(term)) == len(term) for term in terms):
            own = [_own_letters(term, each.shape) for term, each in zip(terms, inputs, strict=True)]
            return graph.product(inputs, own, _own_letters(result, form.shape), form)
    return None


def _own_letters(term: Sequence[Any], shape: tuple[int, ...]) -> Letters:
    return tuple([object() if n == 1 else letter for letter, n in zip(term, shape, strict=True)])


def _matmul_letters(a: Node, b: Node) -> tuple[list[str], str]:
    batch = string.ascii_uppercase[: max(len(a.shape), len(b.shape), 2) - 2]
    rows, columns = "i" * (len(a.shape) > 1), "k" * (len(b.shape) > 1)
    terms = [f"{batch}{rows}j"[-len(a.shape) :], f"{batch}j{columns}"[-len(b.shape) :]]
    return terms, batch + rows + columns


def _reduced(graph: Graph, name: str, array: Node, form: Form, axis: Any, function: Any) -> Node | None:
    usual = form.dtype.char in "df" and array.dtype.char in READABLE
    if not (usual or (name == "sum" and array.dtype == form.dtype == complex)) or not array.size or not array.shape:
        return None
    term = letters(array.shape)
    axes = range(len(term)) if axis is None else normalize_axis_tuple(axis, len(term))
    kept = len(form.shape) == len(term)
    result = tuple([object() if i in axes else letter for i, letter in enumerate(term) if kept or i not in axes])
    if name in ("max", "min"):
        return graph.add("extreme", [array], form, (f"{name}imum", term, result), function)
    total = graph.product([array], [term], result, form)
    if name == "sum":
        return total
    return reformed(graph, graph.apply(np.divide, total, float(array.size // math.prod(form.shape))), form)


def reformed(graph: Graph, node: Node, form: Form) -> Node:
    """The same entries in another form."""
    return node if node.form == form else graph.write(node, None, window(form), form)


def _solved(graph: Graph, inputs: list[Node], form: Form) -> Node | None:
    matrix = inputs[0]
    usual = len(matrix.shape) == 2 and len(form.shape) <= 2 and all(each.dtype == FLOAT64 for each in inputs)
    if not usual or not 0 < matrix.shape[0] <= _MOST_UNKNOWNS or 0 in form.shape:
        return None
    right = inputs[1] if len(inputs) > 1 else graph.constant(device.MODULES[form.type].eye(matrix.shape[0]))
    return graph.add("solve", [matrix, right], form, None, np.linalg.solve)


def _assembled(graph: Graph, parts: list[Node], form: Form, options: Any) -> Node | None:
    ends = options.get("ends", ())
    places = options.get("places") or [
        (slice(None),) * options["axis"] + (slice(*pair),) for pair in itertools.pairwise(ends)
    ]
    node = None
    for place, part in zip(places, parts, strict=True):
        node = graph.write(part, node, window(form, place), form, None)
    return node


def _rolled(graph: Graph, array: Node, form: Form, shift: Any, axis: Any) -> Node | None:
    if (axis is None and len(array.shape) != 1) or not array.size:
        return None
    for distance, along in np.broadcast(shift, 0 if axis is None else axis):
        before, n = (slice(None),) * (along % len(array.shape)), array.shape[along]
        if cut := int(-distance % n):
            node = None
            for source, target in ((slice(cut, n), slice(n - cut)), (slice(cut), slice(n - cut, n))):
                part = graph.read(array, window(array.form, (*before, source)))
                node = graph.write(part, node, window(form, (*before, target)), form, None)
            array = node  # type: ignore[assignment]
    return reformed(graph, array, form)


def _moved(graph: Graph, inputs: list[Node], form: Form, function: Any, numbers: Any, places: list[Any]) -> Node:
    """The result of a function that moves entries, as a read and a write for each argument."""
    numbers, node = np.asarray(device.to_host(numbers)), None
    if not numbers.size or not numbers.all():  # some entries are constants
        node = graph.constant(function(*[x.data if x.kind == "constant" else _zeros(x.form) for x in inputs]))
    for source, place in zip(inputs, places, strict=True):
        if place is None or not (mine := (numbers >= place[0]) & (numbers < place[0] + source.size)).any():
            continue
        key: Any = tuple(_extent(mine, axis) for axis in range(mine.ndim))
        key = key if mine[key].all() else mine
        if source.shape:
            taken = np.asarray(numbers[key] - place[0])
            kind, order = source.dtype.char, source.form.order
            offsets = fresh(source.shape, kind, order).offsets(np.unravel_index(taken, source.shape))
            own = form if taken.shape == form.shape and source.dtype == form.dtype else None
            source = graph.read(source, at_offsets(offsets, kind), own or derived(taken.shape, source.dtype, form))
        whole = source.form == form and mine.all()
        node = source if whole else graph.write(source, node, window(form, key), form, None)
    return reformed(graph, node, form)  # type: ignore[arg-type]


def _extent(mask: np.ndarray, axis: int) -> slice:
    found = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
    return slice(found[0], found[-1] + 1)


def _zeros(form: Form) -> Any:
    return device.MODULES[form.type].zeros(form.shape, form.dtype) if form.type in device.MODULES else form.type(0)
