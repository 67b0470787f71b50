"""The adjoints and the tangents of a turn's nodes, as further nodes.

The linear kinds are their own tangents. A map takes its formula from its rule, and a call runs its rule in each replay.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.nodes import RULE, Graph, Letters, Node, Origin, derived, gradient_form
from diffmagic.compiler.symbols import by_rule
from diffmagic.compiler.windows import window
from diffmagic.core import device
from diffmagic.core.buffers import fit
from diffmagic.core.tangents import pushed
from diffmagic.dispatch.bridge import boxes
from diffmagic.dispatch.whole import NotReplayable


def _wanted(node: Node, moving: Collection[Node]) -> list[int]:
    """The inputs that move it."""
    if node.dtype.kind not in "fc" or node.kind == "guard" or (node.kind in ("map", "call") and node.origin is None):
        if node.data is RULE and any(each in moving for each in node.inputs):
            raise NotReplayable("a library call's second derivative can't be recorded", ())
        return []
    rules = node.origin.op.rules if node.kind == "map" and node.origin else ()
    return [k for k, each in enumerate(node.inputs) if each in moving and (not rules or rules[k] is not None)]


def _shares(graph: Graph, node: Node) -> Node:
    """Of each entry in an extreme: all if it alone was chosen, and an equal part in a tie."""
    (array,), (_, term, result) = node.inputs, node.data
    chosen = graph.apply(np.equal, array, graph.product([node], [result], term, derived(array.shape, node.dtype)))
    counts = graph.product([graph.cast(chosen, node.dtype)], [term], result, node.form)
    return graph.apply(np.divide, chosen, graph.product([counts], [result], term, derived(array.shape, node.dtype)))


def _solved(graph: Graph, matrix: Node, right: Node, node: Node) -> Node:
    return graph.add("solve", [matrix, right], node.form, None, np.linalg.solve)


def _axes(node: Node, first: str) -> Letters:
    """Of a solution or a right-hand side."""
    return (first, "k")[: len(node.shape)]


class _Call:
    """A call's result and arguments, as its rules need them."""

    def __init__(self, node: Node) -> None:
        self.origin: Origin = node.origin  # type: ignore[assignment]
        self.options = getattr(self.origin.step, "options", None)
        self.results = list(node.parts) or [node]
        self._slots, self._count = [part.data for part in node.parts], node.data if node.parts else 0
        reads = self.origin.reads
        self._read = [bool(reads >> min(k + 1, 30) & 1) for k in range(len(node.inputs))]
        self._has_out = bool(reads & 1)
        self.inputs = self.results * self._has_out + [
            x for x, read in zip(node.inputs, self._read, strict=True) if read
        ]

    def whole(self, results: Sequence[Any]) -> Any:
        """From a value for each of `results`, what the op would give."""
        found = dict(zip(self._slots, results, strict=False))
        return tuple(map(found.get, range(self._count))) if self._slots else results[0]

    def values(self, given: Sequence[Any]) -> tuple[Any, list[Any]]:
        rest = iter(given[len(self.results) * self._has_out :])
        return self.whole(given) if self._has_out else None, [next(rest) if read else None for read in self._read]


def _or_zeros(part: Any, node: Node) -> Any:
    form = gradient_form(node.form)
    return np.zeros(form.shape, form.dtype) if part is None else fit(part, (form.shape, form.dtype, np), None)


class Adjoints:
    """`known` has the adjoints that later turns have left. `of` has all, once `nodes` have been gone over backward."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], moving: Collection[Node], known: Sequence[Any]) -> None:
        self.graph, self.of, moving, wanted = graph, dict[Node, Node](), set(moving), {}
        for node in nodes:
            if node.inputs and (inputs := _wanted(node, moving)):
                moving.add(node)
                wanted[node] = inputs
        for node, g in known:
            self._give(node, g)
        for node, inputs in reversed(wanted.items()):
            if node.kind == "call" or (node.kind != "part" and node in self.of):
                getattr(self, f"_{node.kind}")(node, self.of.get(node), inputs)

    def _give(self, node: Node, g: Node) -> None:
        form, graph, before = gradient_form(node.form), self.graph, self.of.get(node)
        g = graph.broadcast(g, form)
        if before is None:
            self.of[node] = g
        elif node.shape and before.kind in ("input", "write"):  # it may be changed in place
            self.of[node] = graph.write(g, before, window(form), form, True)
        else:
            self.of[node] = graph.apply(np.add, before, g)

    def _map(self, node: Node, g: Node, wanted: list[int]) -> None:
        parts = [by_rule(self.graph, node, k, g) for k in wanted]
        if None in parts:
            return self._call(node, g, wanted)
        for k, part in zip(wanted, parts, strict=True):
            self._give(node.inputs[k], part)  # type: ignore[arg-type]
        return None

    def _product(self, node: Node, g: Node, wanted: list[int]) -> None:
        terms, result = node.data
        for k in wanted:
            others, own = [j for j in range(len(terms)) if j != k], node.inputs[k]
            factors, form = [g, *(node.inputs[j] for j in others)], gradient_form(own.form)
            if any(each.dtype.kind == "c" for each in factors):
                form = derived(form.shape, np.result_type(form.dtype, 1j), form)
            self._give(own, self.graph.product(factors, [result, *(terms[j] for j in others)], terms[k], form))

    def _extreme(self, node: Node, g: Node, wanted: list[int]) -> None:
        (array,), (_, term, result) = node.inputs, node.data
        self._give(array, self.graph.product([g, _shares(self.graph, node)], [result, term], term, array.form))

    def _solve(self, node: Node, g: Node, wanted: list[int]) -> None:
        graph, (matrix, right) = self.graph, node.inputs
        adjoint = _solved(graph, graph.product([matrix], [("i", "j")], ("j", "i"), matrix.form), g, node)
        if 0 in wanted:
            factors, terms = [graph.apply(np.negative, adjoint), node], [_axes(node, "i"), _axes(node, "j")]
            self._give(matrix, graph.product(factors, terms, ("i", "j"), matrix.form))
        if 1 in wanted:
            self._give(right, adjoint)

    def _read(self, node: Node, g: Node, wanted: list[int]) -> None:
        graph, (array,), form = self.graph, node.inputs, gradient_form(node.inputs[0].form)
        g = graph.apply(np.negative, g) if node.data.imaginary else g
        self.of[array] = graph.write(g, self.of.get(array) or graph.zeros(form), node.data, form, True)

    def _write(self, node: Node, g: Node, wanted: list[int]) -> None:
        graph, (entries, add), form = self.graph, node.data, gradient_form(node.form)
        if g.form.order != form.order:
            g = graph.write(g, None, window(form), form)
        if 0 in wanted:
            part = graph.read(g, entries)
            self._give(node.inputs[0], graph.apply(np.negative, part) if entries.imaginary else part)
        if 1 in wanted:
            self._give(node.inputs[1], graph.write(graph.constant(0.0), g, entries, form) if add is False else g)

    def _call(self, node: Node, g: Node | None, wanted: list[int]) -> None:
        call = _Call(node)
        seeds, inputs = [self.of.get(each) for each in call.results], [node.inputs[k] for k in wanted]
        given = [seed for seed in seeds if seed is not None]

        def pull(*values: Any) -> list[Any]:
            arrays = iter(values)
            g = call.whole([seed and next(arrays) for seed in seeds])
            parts = call.origin.op.pull(g, *call.values(values[len(given) :]), wanted, call.options)
            return list(map(_or_zeros, parts, inputs))

        if given:
            typed = [_typed(self.graph, seed, each) for seed, each in zip(seeds, call.results, strict=True) if seed]
            parts = self.graph.call(pull, [*typed, *call.inputs], [gradient_form(each.form) for each in inputs])
            for each, part in zip(inputs, parts, strict=True):
                self._give(each, part)


def _typed(graph: Graph, g: Node, node: Node) -> Node:
    """A call is given a node's adjoint or tangent on the node's own device."""
    form, axes = gradient_form(node.form), tuple(range(len(node.shape)))
    return g if g.form.type is form.type else graph.product([g], [axes], axes, form)


class Tangents:
    """`of` has the tangents of `nodes` along one direction, given those of some inputs."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], known: Mapping[Node, Node]) -> None:
        self.graph, self.of = graph, dict(known)
        for node in nodes:
            graph.nodes += [node, *node.parts] if node.kind != "part" else []
            if node.kind != "part" and node.inputs and (wanted := _wanted(node, self.of)):
                push: Callable[..., Node | None] = getattr(self, f"_{node.kind}")
                if (tangent := push(node, {k: self.of[node.inputs[k]] for k in wanted})) is not None:
                    self.of[node] = graph.broadcast(tangent, gradient_form(node.form))

    def _total(self, parts: Sequence[Any]) -> Node:
        total: Node = parts[0]
        for part in parts[1:]:
            total = self.graph.apply(np.add, total, part)
        return total

    def _map(self, node: Node, tangents: dict[int, Node]) -> Node | None:
        parts = [by_rule(self.graph, node, k, tangent) for k, tangent in tangents.items()]
        if None not in parts:
            return self._total(parts)
        self._call(node, tangents)
        return None

    def _product(self, node: Node, tangents: dict[int, Node]) -> Node:
        factors = ([*node.inputs[:k], tangent, *node.inputs[k + 1 :]] for k, tangent in tangents.items())
        terms, result = node.data
        return self._total([self.graph.product(each, terms, result, node.form) for each in factors])

    def _extreme(self, node: Node, tangents: dict[int, Node]) -> Node:
        _, term, result = node.data
        return self.graph.product([tangents[0], _shares(self.graph, node)], [term, term], result, node.form)

    def _solve(self, node: Node, tangents: dict[int, Node]) -> Node:
        graph, right = self.graph, [tangents[1]] if 1 in tangents else []
        if 0 in tangents:
            change = graph.product([tangents[0], node], [("i", "j"), _axes(node, "j")], _axes(node, "i"), node.form)
            right.append(graph.apply(np.negative, change))
        return _solved(graph, node.inputs[0], self._total(right), node)

    def _read(self, node: Node, tangents: dict[int, Node]) -> Node:
        graph, form = self.graph, gradient_form(node.inputs[0].form)
        laid = (
            tangents[0] if tangents[0].form.order == form.order else graph.write(tangents[0], None, window(form), form)
        )
        return graph.read(laid, node.data, gradient_form(node.form))

    def _write(self, node: Node, tangents: dict[int, Node]) -> Node:
        graph, (entries, add) = self.graph, node.data
        before = tangents.get(1) or graph.zeros(node.form) if len(node.inputs) > 1 else None
        return graph.write(tangents.get(0) or graph.constant(0.0), before, entries, node.form, add)

    def _call(self, node: Node, tangents: dict[int, Node]) -> None:
        if node.origin is None or node.origin.step is None:
            raise NotReplayable("a library call's second derivative can't be recorded", ())
        call, step = _Call(node), node.origin.step
        results = [each for each in call.results if each.dtype.kind in "fc"]
        if node.parts and not node.origin.reads & 1:  # they tell the forms
            node.origin = node.origin._replace(reads=node.origin.reads | 1)
            call = _Call(node)

        def push(*values: Any) -> list[Any]:
            given = {k: device.module_of(x).asarray(x)[None] for k, x in zip(tangents, values, strict=False)}
            step.out, step.args = call.values(values[len(tangents) :])
            with boxes():
                found = pushed(step, list(map(given.get, range(len(node.inputs)))), 1)
            parts = [found[each.data] for each in results] if node.parts else [found]
            return [_or_zeros(None if x is None else x[0], each) for x, each in zip(parts, results, strict=True)]

        typed = [_typed(self.graph, tangent, node.inputs[k]) for k, tangent in tangents.items()]
        parts = self.graph.call(push, [*typed, *call.inputs], [gradient_form(each.form) for each in results])
        self.of.update(zip(results, parts, strict=True))
