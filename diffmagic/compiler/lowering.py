"""What each kind of node comes to, in statements and calls."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.contractions import contract
from diffmagic.compiler.memory import Memory, assign
from diffmagic.compiler.nodes import Node, is_view
from diffmagic.compiler.operations import FORMULAS, READABLE, TESTS, WRITABLE
from diffmagic.compiler.places import ITEM_SIZES, Block, Place, fresh, is_packed
from diffmagic.compiler.statements import TINY, Statements, suits
from diffmagic.compiler.windows import Window, overlaps
from diffmagic.core import device
from diffmagic.core.forms import Form

_MOST_COMPARED = 32  # entries, for a maximum to be taken as a chain of comparisons
_PLAIN_POWERS = {sign * n for sign in (1, -1) for n in (0.5, 1.5, 2.5, 3.5, *range(1, 17))}
_NEVER = math.inf


class Stale(Exception):
    """The recording doesn't hold at these values. The argument is the position of the step to blame, if known."""


def needed(nodes: Sequence[Node], roots: Collection[Node], given: Collection[Node]) -> list[Node]:
    """The `roots` and all that they are computed from, as far back as the `given` ones."""
    wanted, kept = set(roots), []
    for node in reversed(nodes):
        if node in wanted:
            kept.append(node)
            if node not in given:
                wanted.update(node.inputs)
    return kept[::-1]


class Lowering(Statements):
    """Runs `nodes` as far as the `stores` and the `effects` need them.

    `given` has the places of those that needn't be computed, of which the `spare` ones may be overwritten. `flags` has,
    by a guard's position, the address of a number that stays zero while it holds, and what to blame.
    """

    def __init__(
        self,
        memory: Memory,
        nodes: Sequence[Node],
        given: Mapping[Node, Place],
        spare: Collection[Node],
        stores: Sequence[tuple[Node, Place]],
        effects: Sequence[Node] = (),
        flags: Mapping[int, tuple[int, Any]] = {},
    ) -> None:
        super().__init__(memory)
        self._places, self._flags, self._flag_places = dict(given), flags, dict[int, Place]()
        nodes, blocks = (
            needed(nodes, [*effects, *(node for node, _ in stores)], given),
            {x.block for x in given.values()},
        )
        late = [(node, target) for node, target in stores if target.block in blocks]
        early: dict[Node, list[Place]] = {}
        for node, target in stores:
            early.setdefault(node, []).extend([] if target.block in blocks else [target])
        self._plan(nodes, given, spare, early, [node for node, _ in late])
        for node in nodes:
            if node not in given:
                getattr(self, f"_{node.kind}")(node)
            for target in early.get(node, ()):
                if target != self._places[node]:
                    self.copy(target, self._places[node])
        self._move([(target, self._places[node]) for node, target in late if target != self._places[node]])

    def _plan(
        self, nodes: list[Node], given: Collection[Node], spare: Collection[Node], early: Any, late: list[Node]
    ) -> None:
        """Find the writes that are done in place, how long each view is in use, and what is computed at its target."""
        last: dict[Node, float] = dict.fromkeys(late, _NEVER)
        self._until, self._overwritten, self._homes = dict(last), dict[Node, int](), dict[Node, Place]()
        self._in_place, self._needed, until = set[Node](), set(nodes), self._until
        for index in range(len(nodes) - 1, -1, -1):
            node = nodes[index]
            if node in given:
                continue
            if node not in self._overwritten and early.get(node) and is_packed(early[node][0], node.form):
                self._homes[node] = early[node][0]
            before = node.inputs[-1] if node.inputs else node
            if node.kind == "write" and before is not node.inputs[0] and before not in last:
                own = before in spare if before in given else before.kind not in ("constant", "input")
                if own and before.form[1:] == node.form[1:]:
                    self._in_place.add(node)
                    self._overwritten[before] = index
                    if node in self._homes:
                        self._homes[before] = self._homes[node]
            reach = until.get(node, index) if node.kind == "read" or _is_view(node) else index
            for each in node.inputs:
                last.setdefault(each, index)
                until[each] = max(until.get(each, 0), reach)

    def _move(self, moves: list[tuple[Place, Place]]) -> None:
        """Make copies as if all at once."""
        targets = {target.block for target, _ in moves}
        for i, (target, source) in enumerate(moves):
            if source.block in targets:
                moves[i] = target, fresh(source.shape, source.kind)
                self.copy(moves[i][1], source)
        for target, source in moves:
            self.copy(target, source)

    def _own(self, node: Node) -> Place:
        self._places[node] = place = self._homes.get(node) or fresh(node.shape, node.dtype.char, node.form.order)
        return place

    def _look(self, node: Node, place: Place) -> None:
        """Let a node look into its input, unless either is overwritten meanwhile."""
        write = self._overwritten.get(node.inputs[0])
        if node in self._overwritten or (write is not None and write <= self._until.get(node, -1)):
            self.copy(self._own(node), place)
        else:
            self._places[node] = place

    def _input(self, node: Node) -> None:
        self._places[node] = node.data

    def _constant(self, node: Node) -> None:
        self._places[node] = self.memory.constant(
            node.data if node.shape else node.dtype.type(device.to_host(node.data))
        )

    def _map(self, node: Node) -> None:
        name, inputs, out = node.data, node.inputs, self._own(node)
        args = [self._places[each] for each in inputs]
        long = name in TESTS and all(arg.kind in "lq" for arg in args)  # doubles can't tell all of these apart
        if name not in FORMULAS or not suits(name, out.kind, args) or long:
            return self._call(node)
        if name == "power" and inputs[1].kind == "constant" and not inputs[1].shape and inputs[1].data in _PLAIN_POWERS:
            return self.emit("copy", out, self._power(args[0], float(inputs[1].data)))
        if out.kind in "f?" and {x.dtype.char for x in inputs if x.form.type not in (float, int)} - {"?"} == {"f"}:
            for i, each in enumerate(inputs):
                if each.form.type in (float, int):  # NumPy takes Python's numbers in the precision of the arrays
                    args[i] = fresh((), "f")
                    self.emit("copy", args[i], self._places[each])
        return self.emit(name, out, *args)

    def _power(self, base: Place, exponent: float) -> Place:
        """By products, a root and a reciprocal, which are many times quicker than C's `pow`."""
        if exponent < 0:
            return self.computed("reciprocal", self._power(base, -exponent))
        if exponent <= 1:
            return self.computed("sqrt", base) if exponent < 1 else base
        half = 2 ** math.ceil(math.log2(exponent) - 1)
        larger = self._power(base, half)
        return self.computed("multiply", larger, larger if exponent == 2 * half else self._power(base, exponent - half))

    def _product(self, node: Node) -> None:
        (terms, result), factors = node.data, [self._places[each] for each in node.inputs]
        if not _is_view(node):
            return contract(self, self._own(node), result, factors, terms)
        strides = dict(zip(terms[0], factors[0].strides, strict=True))
        return self._look(node, factors[0].at(0, node.shape, tuple([strides.get(letter, 0) for letter in result])))

    def _extreme(self, node: Node) -> None:
        (name, term, result), source = node.data, self._places[node.inputs[0]]
        if node.inputs[0].size > _MOST_COMPARED * node.size:
            return self._call(node)
        ranges = [[slice(None)] if x in result else range(n) for x, n in zip(term, source.shape, strict=True)]
        found = functools.reduce(
            functools.partial(self.computed, name), map(source.indexed, itertools.product(*ranges))
        )
        return self.emit("copy", self._own(node).spread(node.shape), found.spread(found.shape))

    def _solve(self, node: Node) -> None:
        if self.memory.module is not np:
            return self._call(node)
        (matrix, right), n = map(self._places.__getitem__, node.inputs), node.shape[0]
        scratch, solution = fresh(matrix.shape), fresh(node.shape)
        self.copy(scratch, matrix)
        self.copy(solution, right)
        self.call(None, scratch, solution.at(0, (n, node.size // n), (8 * node.size // n, 8)))
        return self.copy(self._own(node), solution)

    def _read(self, node: Node) -> None:
        window, source = node.data, node.inputs[0]
        array = self._places[source]
        if not is_packed(array, source.form):
            self.copy(array := fresh(source.shape, source.dtype.char, source.form.order), self._places[source])
        if window.offsets is None:
            return self._look(node, window.on(array))
        out = self._own(node)
        if out.kind not in WRITABLE:
            index = _indexing(window)
            return self.call(
                lambda out, flat, at: assign(out, flat[index(at)]), out, *self._flat(window, array, source)
            )
        if type(window.offsets) is not np.ndarray or window.offsets.size > TINY:
            return self.emit("take", out, window.on(array), self._offsets(window))
        for key, part in _parts(window, array):
            self.emit("copy", out.indexed(key), part)
        return None

    def _offsets(self, window: Window) -> Place:
        found = np.int64(0) if window.offsets is None else window.offsets
        return found if isinstance(found, Place) else self.memory.constant(found)

    def _flat(self, window: Window, array: Place, node: Node) -> tuple[Place, Place]:
        size = ITEM_SIZES[window.kind]
        whole = Window(0, (node.size * node.dtype.itemsize // size,), (size,), window.kind)
        return whole.on(array), self._offsets(window)

    def _write(self, node: Node) -> None:
        (window, add), (value, *before) = node.data, node.inputs
        if node in self._in_place:
            array = self._places[node] = self._places[before[0]]
        else:
            array = self._own(node)
            for each in before:
                self.copy(array, self._places[each])
        target, source = window.on(array), self._places[value]
        if window.offsets is None and not (add and window.repeats):
            return self._assign(target, source, add)
        if type(window.offsets) is np.ndarray and window.offsets.size <= TINY and not window.repeats:
            source = source.at(0, window.shape, _broadcast(source, window.shape))
            for key, part in _parts(window, array):
                self._assign(part, source.indexed(key), add)
            return None
        if window.offsets is None and 0 in window.strides and source.kind in "df":
            axes = [axis for axis, stride in enumerate(window.strides) if not stride]
            total = fresh(tuple([n if stride else 1 for n, stride in zip(window.shape, window.strides, strict=True)]))
            self.total(total, source.at(0, window.shape, _broadcast(source, window.shape)), axes)
            window, source = window._replace(shape=total.shape), total
            target = window.on(array)
            if not overlaps(window.shape, window.strides, window.kind):
                return self._assign(target, source, add)
        if target.kind in "df" and source.kind in READABLE:
            return self.emit("scatter" if add else "put", target, self._offsets(window), source)
        index, store = _indexing(window), device.add_at if add else lambda flat, key, x: flat.__setitem__(key, x)
        return self.call(lambda x, flat, at: store(flat, index(at), x), source, *self._flat(window, array, node))

    def _assign(self, target: Place, source: Place, add: bool) -> None:
        if not add:
            self.copy(target, source)
        elif suits("add", target.kind, [target, source]):
            self.emit("add", target, target, source)
        else:
            self.call(lambda target, source: target.__iadd__(source), target, source)

    def _call(self, node: Node) -> None:
        function, converters = node.function, [as_recorded(each.form) for each in node.inputs]
        parts = [part for part in node.parts if part in self._needed]
        outs = [self._places.get(each) or self._own(each) for each in (parts if node.parts else [node])]
        slots, count = [part.data for part in parts], len(outs)

        def compute(*arrays: Any) -> None:
            found = function(*[convert(array) for convert, array in zip(converters, arrays[count:], strict=True)])
            for out, result in zip(arrays, [found[slot] for slot in slots] if several else [found], strict=False):
                _fill(out, result)

        def compute_into(out: Any, *arrays: Any) -> None:
            function(*[convert(array) for convert, array in zip(converters, arrays, strict=True)], out=out)

        several = bool(node.parts)
        direct = node.kind == "map" and type(function) is np.ufunc and self.memory.module is np and node.shape
        self.call(compute_into if direct else compute, *outs, *[self._places[each] for each in node.inputs])

    def _part(self, node: Node) -> None:
        """Its call has filled it."""

    def _guard(self, node: Node) -> None:
        (value, expected), (address, blame) = map(self._places.__getitem__, node.inputs), self._flags[node.data]

        def compare(found: Any, wanted: Any) -> None:
            if not (found == wanted).all():
                raise Stale(blame)

        if not suits("not_equal", "?", [value, expected]) or value.kind in "lq":
            return self.call(compare, value, expected)
        flag = self._flag_places.setdefault(node.data, Place(Block(8, address), 0, (), (), "d"))
        differences = self.computed("not_equal", value, expected)
        if value.shape:
            self.total(count := fresh(()), differences, range(len(value.shape)))
            differences = count
        return self.emit("add", flag, flag, differences)


def _is_view(node: Node) -> bool:
    return node.kind == "product" and is_view(node.inputs, *node.data)


def _broadcast(place: Place, shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [0] * len(shape) + [stride if n > 1 else 0 for stride, n in zip(place.strides, place.shape, strict=True)]
    return tuple(strides[len(place.shape) :])


def _parts(window: Window, array: Place) -> list[tuple[Any, Place]]:
    """For each of a few offsets: its index, and the entries there."""
    place, found = window.on(array), []
    for index in np.ndindex(window.offsets.shape):
        key = tuple([i if n > 1 else slice(None) for i, n in zip(index, window.offsets.shape, strict=True)])
        part = place.indexed(key)
        found.append((key, part.at(int(window.offsets[index]), part.shape, part.strides)))
    return found


def _indexing(window: Window) -> Callable[[Any], Any]:
    """What turns a window's offsets into an index for the flat array."""
    return lambda offsets: window.all_offsets(offsets) // ITEM_SIZES[window.kind]


def as_recorded(form: Form) -> Callable[[Any], Any]:
    """What turns the array at a node's place into the kind of value that the cell saw."""
    kind, module = form.type, device.MODULES.get(form.type)
    if module is None:
        if kind in (float, np.float64):
            return lambda array: kind(array.item())
        return lambda array: kind(device.to_host(array)[()])
    return device.to_host if module is np else lambda array: array


def _fill(out: Any, result: Any) -> None:
    if np.shape(result) != out.shape or np.iscomplexobj(result) != (out.dtype.kind == "c"):
        raise Stale(None)
    assign(out, result)
