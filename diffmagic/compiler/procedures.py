"""What is run for each of a group of turns: forward, forward while saving for the backward pass, or backward."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.derivatives import Adjoints, Tangents
from diffmagic.compiler.lowering import Lowering, needed
from diffmagic.compiler.memory import LINE
from diffmagic.compiler.nodes import Graph, Node, gradient_form
from diffmagic.compiler.places import Block, Place, Shift, packed
from diffmagic.compiler.residuals import computed_again, residuals
from diffmagic.compiler.storage import Storage
from diffmagic.compiler.tables import Procedure
from diffmagic.compiler.translation import Translation
from diffmagic.compiler.turns import Turns
from diffmagic.core.forms import Form


class Procedures:
    """After `plan_backward`, each turn saves `frame_size` bytes, and `frames` must be given their addresses."""

    def __init__(self, code: Translation, turns: Turns, storage: Storage, flags: Mapping[int, Any]) -> None:
        self._code, self._turns, self._storage, self._flags = code, turns, storage, flags
        self.visits, self.frames, self.frame_size = code.visits, Shift(code.visits), 0
        self._nodes = code.graph.nodes
        self.has_calls = any(node.kind == "call" for node in self._nodes)  # those may run the user's code
        self._taken = {int(storage.takes[rows[0]]) for _, rows in code.exports}
        self._saved: dict[Node, int] = {}  # where each is in a frame
        self._blocks: dict[tuple[int, Any], Block] = {}

    def _place(self, form: Form, addresses: np.ndarray, rows: np.ndarray) -> Place:
        """Those of one procedure are in one block if they are the same in every turn."""
        found = addresses[rows]
        address, shift = int(found[0]), self._code.shift(found)
        size, strides = packed(form.shape, form.dtype.itemsize, form.order)
        block = self._blocks.setdefault((address, shift), Block(size, address))
        return Place(block, 0, form.shape, strides, form.dtype.char, shift)

    def _located(self, nodes: Sequence[tuple[Node, np.ndarray]], addresses: np.ndarray) -> list[tuple[Node, Place]]:
        return [(node, self._place(node.form, addresses, rows)) for node, rows in nodes]

    def _derivatives(self, nodes: Sequence[tuple[Node, Node, np.ndarray]]) -> list[tuple[Node, Place]]:
        """Each is laid out like its value."""
        addresses = self._storage.derivatives
        return [(node, self._place(gradient_form(value.form), addresses, rows)) for node, value, rows in nodes]

    def _in_frame(self) -> list[tuple[Node, Place]]:
        found = []
        for node, offset in self._saved.items():
            size, strides = packed(node.shape, node.dtype.itemsize, node.form.order)
            found.append((node, Place(Block(size, offset), 0, node.shape, strides, node.dtype.char, (self.frames,))))
        return found

    def _lowered(self, nodes: Sequence[Node], given: Any, spare: Collection[Node], stores: Any, forward: bool) -> Any:
        effects, self._blocks = self._code.effects if forward else (), {}
        items = Lowering(self._code.memory, nodes, dict(given), spare, stores, effects, self._flags).items
        return Procedure(items, len(self.visits), any(node.kind == "guard" for node in effects))

    def _forward(self, nodes: Sequence[Node], given: Any = (), spare: Any = (), stores: Any = ()) -> Procedure:
        """The turn itself, and what else is asked for."""
        code, values = self._code, self._storage.values
        spare = {*spare, *(node for node, rows in code.imports if rows[0] in self._taken)}
        given, stores = [*self._located(code.imports, values), *given], [*self._located(code.exports, values), *stores]
        return self._lowered(nodes, given, spare, stores, True)

    def forward(self, saving: bool = False) -> Procedure:
        return self._forward(self._nodes, stores=self._in_frame() if saving else ())

    def with_tangents(self) -> Procedure:
        code, graph, moving = self._code, Graph(), self._turns.rows.moving
        known = [
            (graph.add("input", (), gradient_form(x.form)), x, rows) for x, rows in code.imports if moving[rows[0]]
        ]
        found = Tangents(graph, self._nodes, {value: tangent for tangent, value, _ in known}).of
        made = [
            (found.get(x) or graph.zeros(gradient_form(x.form)), x, rows) for x, rows in code.exports if moving[rows[0]]
        ]
        spare = [tangent for tangent, _, rows in known if rows[0] in self._taken]
        return self._forward(graph.nodes, self._derivatives(known), spare, self._derivatives(made))

    def _differentiate(self) -> None:
        """The last turn to pass an adjoint to an import stores it. The others add to what is there."""
        code, turn, last = self._code, self.visits[0], self._turns.last_moving
        self._graph = graph = Graph(self._nodes)
        ends = [*code.exports, *code.imports]
        self._known = [
            (graph.add("input", (), gradient_form(x.form)), x, rows) for x, rows in ends if last[rows[0]] > turn
        ]
        moving = [(node, rows) for node, rows in code.imports if last[rows[0]] >= turn]
        found = Adjoints(graph, self._nodes, [x for x, _ in moving], [(x, g) for g, x, _ in self._known[::-1]]).of
        self._made = [(found.get(x) or graph.zeros(gradient_form(x.form)), x, rows) for x, rows in moving]

    def both_ways(self) -> Procedure:
        self._differentiate()
        spare = [node for node, _, _ in self._known]
        lasting = {node for node, rows in self._code.imports if self._storage.lasting[rows[0]]}
        nodes = computed_again(self._graph.nodes, len(self._nodes), lasting)
        return self._forward(nodes, self._derivatives(self._known), spare, self._derivatives(self._made))

    def plan_backward(self) -> None:
        self._differentiate()
        code, own, roots = self._code, set(self._nodes), [node for node, _, _ in self._made]
        self._lasting = [(x, rows) for x, rows in (*code.exports, *code.imports) if self._storage.lasting[rows[0]]]
        wanted = own.intersection(needed(self._graph.nodes, roots, own))
        for node in residuals(self._nodes, wanted, [node for node, _ in self._lasting]):
            size = max(node.size, 1) * node.dtype.itemsize
            self._saved[node] = self.frame_size + -self.frame_size % (
                LINE if size >= LINE else max(node.dtype.itemsize, 8)
            )
            self.frame_size = self._saved[node] + size
        self.frame_size += -self.frame_size % (LINE if self.frame_size >= 4 * LINE else 32)

    def backward(self) -> Procedure:
        known, made = self._derivatives(self._known), self._derivatives(self._made)
        given = [*self._located(self._lasting, self._storage.values), *self._in_frame(), *known]
        return self._lowered(self._graph.nodes, given, [node for node, _ in known], made, False)
