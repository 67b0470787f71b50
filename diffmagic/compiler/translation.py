"""Turns that are alike, as one graph. What differs between them is found at a place that shifts from turn to turn."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.expansions import expanded, reformed
from diffmagic.compiler.memory import LONG, Memory
from diffmagic.compiler.nodes import NOTHING, Graph, Node, Origin, as_constant, derived
from diffmagic.compiler.places import Block, Place, Shift
from diffmagic.compiler.rows import Rows, Variant
from diffmagic.compiler.turns import Turns
from diffmagic.compiler.windows import Window, at_offsets, window
from diffmagic.core import device
from diffmagic.core.forms import Form, Kind, form_of
from diffmagic.core.op import DECIDE, LEAF, PICK, READ, WRITE
from diffmagic.core.sealing import key_of
from diffmagic.core.tape import OPS, READ_CODE, WRITE_CODE


class Translation:
    """`imports` and `exports` have nodes, each with its row in every one of the `visits`, which are turns."""

    def __init__(self, turns: Turns, visits: np.ndarray, memory: Memory) -> None:
        rows, first = turns.rows, visits[0]
        self.rows: Rows = rows
        self.visits, self.memory, self.graph = visits, memory, Graph()
        self.imports: list[tuple[Node, np.ndarray]] = []
        self.effects: list[Node] = []  # with the guards
        self._shifts: dict[bytes, Shift] = {}
        self._of: dict[int, Node] = {}  # by its row in the first visit
        edges = np.arange(*turns.edge_starts[first : first + 2])
        edges = edges[turns.of[rows.parents[edges]] != first]
        for edge in edges[np.sort(np.unique(rows.parents[edges], return_index=True)[1])].tolist():
            theirs = rows.parents[turns.edge_starts[visits] + (edge - turns.edge_starts[first])]
            node = self._of[int(theirs[0])] = self.graph.add("input", (), rows.forms[rows.form[theirs[0]]])
            self.imports.append((node, theirs))
        own = rows.order[np.arange(turns.starts[first + 1] - turns.starts[first])[:, None] + turns.starts[visits]]
        firsts = own[:, 0]
        columns = firsts, rows.codes[firsts], rows.form[firsts], rows.moving[firsts], rows.guards[firsts]
        for theirs, (row, code, form, moving, guard) in zip(own, np.column_stack(columns).tolist(), strict=True):
            self._of[row] = node = (self._bare if code else self._general)(row, theirs, rows.forms[form], moving)
            if rows.effects[row]:
                self.effects.append(node)
            if guard:
                self._guard(node, row, theirs)
        self.exports = [(self._of[int(theirs[0])], theirs) for theirs in own[turns.last[firsts] >= 0]]

    def shift(self, distances: np.ndarray) -> tuple[Shift, ...]:
        """What moves a place from where it is in the first visit."""
        if len(distances) == 1 or not (distances := distances.astype(np.int64) - distances[0]).any():
            return ()
        return (self._shifts.setdefault(distances.tobytes(), Shift(distances)),)

    def _varying(self, values: Sequence[Any], which: np.ndarray) -> Place:
        """The place of `values[which[visit]]`, which have one shape and dtype."""
        if type(values[0]) in device.MODULES and values[0].nbytes >= LONG // 8:
            places = list(map(self.memory.constant, values))
            if all(place.strides == places[0].strides for place in places):
                addresses = np.array([place.block.address + place.offset for place in places])[which]
                return Place(Block(0, int(addresses[0])), 0, *places[0][2:5], self.shift(addresses))
        stack = values if type(values) is np.ndarray else np.array(list(map(device.to_host, values)))
        place = self.memory.constant(stack)
        return place.indexed(int(which[0]))._replace(shift=self.shift(which * place.strides[0]))

    def _constant(self, values: Sequence[Any], which: np.ndarray) -> Node:
        keys = map(_identity, values)
        first = next(keys) if len(values) > 1 else None
        if first is None or all(key == first for key in keys):
            return self.graph.constant(values[0])
        return self.graph.add("input", (), form_of(values[0]), self._varying(values, which))  # type: ignore[arg-type]

    def _number(self, numbers: np.ndarray) -> Node:
        bits = numbers.view(np.int64)
        if len(bits) == 1 or (bits == bits[0]).all():
            return self.graph.constant(float(numbers[0]))
        return self.graph.add("input", (), form_of(0.0), self._varying(numbers, np.arange(len(bits))))  # type: ignore[arg-type]

    def _each(self, find: Any, theirs: np.ndarray) -> Node:
        """A constant that is looked up by its row."""
        return self._constant([as_constant(find(row)) for row in theirs.tolist()], np.arange(len(theirs)))

    def _bare(self, row: int, theirs: np.ndarray, form: Form, moving: bool) -> Node:
        tape, graph = self.rows.tape, self.graph
        code, parents = tape.codes[row], [self._of.get(tape.lefts[row]), self._of.get(tape.rights[row])]
        if code < READ_CODE:
            op = OPS[code]
            inputs = [parent or self._number(tape.column("constants")[theirs]) for parent in parents[: op.forward.nin]]
            return graph.map(op.name, op.forward, inputs, form, Origin(op, -1, tape.step(row)) if moving else None)
        shift = self.shift(8 * tape.column("constants")[theirs].astype(np.int64)) if len(theirs) > 1 else ()
        entry = Window(8 * int(tape.constants[row]), (), (), "d", shift)
        array = parents[0] or self._each(self.rows.base, theirs)
        if code == WRITE_CODE:
            return graph.write(parents[1], array, entry, form)  # type: ignore[arg-type]
        return graph.read(reformed(graph, array, array.form._replace(order=None)), entry, form)

    def _general(self, row: int, theirs: np.ndarray, form: Form, moving: bool) -> Node:
        graph, step, (variants, which) = self.graph, self.rows.tape.step(row), self._variants(theirs)
        op, parents = step.op, [self._of.get(step.parent(k)) for k in range(step.count)]
        first: Any = parents[0] if parents else None
        if op is LEAF or op is DECIDE:
            return first if op is DECIDE else reformed(graph, first, form)
        if op is PICK:
            first.data, first.parts = step.args[1], [*first.parts, graph.add("part", [first], form, step.args[0])]
            return first.parts[-1]
        if op is READ:
            return graph.read(first, self._window(variants, which), form)
        if op.kind in (Kind.NOISE, Kind.DRAW):
            return graph.add("call", (), form, None, op.forward)
        inputs = [
            parent or self._constant([variant.constants[k] for variant in variants], which)
            for k, parent in enumerate(parents)
            if k or op is not WRITE
        ]
        if op is WRITE:
            whole = step.options is not None and step.options.whole
            before = None if whole else first or self._each(self.rows.base, theirs)
            return self._write(inputs[0], before, variants, which, form)
        return expanded(graph, op, step.options, inputs, form, Origin(op, op.reads_of(step), step) if moving else None)

    def _variants(self, theirs: np.ndarray) -> tuple[list[Variant], np.ndarray]:
        numbers = self.rows.variant[theirs]
        if len(numbers) == 1 or (numbers == numbers[0]).all():
            return [self.rows.variants[numbers[0]]], np.zeros(len(numbers), np.int64)
        distinct, which = np.unique(numbers, return_inverse=True)
        return [self.rows.variants[number] for number in distinct.tolist()], which

    def _window(self, variants: list[Variant], which: np.ndarray) -> Window:
        windows: list[Any] = [variant.window for variant in variants]
        first: Window = windows[which[0]]
        if len(windows) == 1:
            return first
        if first.offsets is None and not first.repeats:
            return first._replace(shift=self.shift(np.array([each.offset for each in windows])[which]))
        offsets = [np.asarray(each.offset if each.offsets is None else each.offset + each.offsets) for each in windows]
        if all(itertools.starmap(np.array_equal, itertools.pairwise(offsets))):
            return first
        return first._replace(offset=0, offsets=self._varying(offsets, which))

    def _write(self, value: Node, before: Node | None, variants: list[Variant], which: np.ndarray, form: Form) -> Node:
        graph, entries, (step, _, _, winners) = self.graph, self._window(variants, which), variants[0]
        if before is None and value.form == form and not entries.shift and entries[:6] == window(form)[:6]:
            return value
        if winners is not None and value.shape:
            spread = derived(winners[0], value.dtype, value.form)._replace(order=None)
            value = reformed(graph, graph.broadcast(value, spread), spread)
            value = graph.read(value, at_offsets(winners[1] * value.dtype.itemsize, value.dtype.char))
        return graph.write(value, before, entries, form, step.options is not None and step.options.add)

    def _guard(self, node: Node, row: int, theirs: np.ndarray) -> None:
        tape = self.rows.tape
        if tape.codes[row]:
            expected = self._number(tape.column("values")[theirs])
        else:
            expected = self._each(self.rows.value, theirs)
        self.effects.append(self.graph.add("guard", (node, expected), NOTHING, tape.positions[row]))


def _identity(value: Any) -> Any:
    """Equal for constants that are. A long array is known by where it lies, unless it repeats one entry."""
    if type(value) not in device.MODULES or value.nbytes < LONG // 8:
        return key_of(device.to_host(value) if type(value) in device.MODULES else value)
    return (device.address(value), value.strides) if any(value.strides) else repr(value.flat[0])
