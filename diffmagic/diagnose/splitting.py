"""Running a tape again, with the close eigenvalues and singular values of its matrices moved apart."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.checkpoints import Checkpoints
from diffmagic.core.forms import Kind, Value
from diffmagic.core.graph import descendants
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.leaves import argument
from diffmagic.core.nests import nested_map, plain, rebuild
from diffmagic.core.op import COPY, DECIDE, Op, snapshot, step_of
from diffmagic.core.retracing import Retracing
from diffmagic.core.tape import Step, Tape, using
from diffmagic.core.values import copied
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.recompute import revisit
from diffmagic.dispatch.bridge import boxes
from diffmagic.rules.numpy._arrays import adjoint, transposed
from diffmagic.rules.numpy._crowding import NARROW, close, gaps, noise, precision
from diffmagic.rules.numpy.decompositions import DECOMPOSITIONS, GUARDS, matched


class Move(NamedTuple):
    """`size` is relative to the largest value; or if `local`, to a group's distance from the others and from zero."""

    size: float
    local: bool
    up: bool
    shaken: bool = False  # the results get a few more roundings, to show what those do


class Spectrum:
    """One decomposition as the run had it: its matrix is `left * values @ right`."""

    def __init__(self, step: Step) -> None:
        self.family, self.out = step.op.name, snapshot(step.out)
        self._op = step.op
        self.values: Value
        if self.family == "svd":
            whole = isinstance(self.out, tuple)
            u, self.values, vh = self.out if whole else np.linalg.svd(step.args[0], full_matrices=False)
            self.left, self.right = u[..., : self.values.shape[-1]], vh[..., : self.values.shape[-1], :]
        else:
            self.values, self.left = self.out
            self.right = adjoint(self.left) if self.family == "eigh" else np.linalg.inv(self.left)

    def shift(self, move: Move) -> Value:
        """What to add to the matrix. It spaces each group's values evenly, in order, and turns their vectors."""
        values, singular = device.to_host(self.values), self.family == "svd"
        left, right = device.to_host(self.left), device.to_host(self.right)
        rng, together = np.random.default_rng(move.up), _joined(close(values, NARROW))
        count, sizes, eye = np.sum(together, -1), np.abs(values), np.eye(values.shape[-1])
        zero = np.any(together & (sizes <= noise(values, NARROW))[..., None, :], -1)
        largest = np.max(sizes, -1, keepdims=True, initial=0)
        reach = np.where(largest > 0, largest, 1.0) * np.ones(values.shape)
        if move.local:
            room = np.min(np.where(together, np.inf, np.abs(gaps(values))), -1, initial=np.inf)
            reach = np.minimum(reach, np.minimum(room, np.where(zero, np.inf, sizes)))
            reach = np.min(np.where(together, reach[..., None, :], np.inf), -1, initial=np.inf)
        rank = np.sum(np.triu(together) if singular else np.tril(together), -1)
        low = singular & np.any(together & (sizes <= 4 * move.size * reach)[..., None, :], -1)  # they can only go up
        unit = np.where((count > 1) | (zero & singular), move.size * reach / count, 0)[..., None]
        mixing = np.triu(_uneven(rng, together.shape, left.dtype), 1) * together
        mixing = mixing + np.where((zero & singular)[..., None], -1, 1) * adjoint(mixing)
        inner = eye * np.where(move.up | low, rank, rank - count - 1)[..., None] + mixing / np.sqrt(count)[..., None]
        total = left @ (unit * inner) @ right
        if singular:  # the vector of a zero may also leave the span of the others
            for flip, a, b in ((np.asarray, left, right), (adjoint, adjoint(right), adjoint(left))):
                away = _uneven(rng, a.shape, a.dtype) / np.sqrt(a.shape[-2])
                total = total + flip((away - a @ (adjoint(a) @ away)) @ (unit * zero[..., None] * b))
        return device.module_of(self.values).asarray(total)

    def op(self, move: Move) -> Op:
        def forward(a: Value, **options: Any) -> Any:
            out = self._aligned(self._op.forward(a, **options))
            return nested_map(_shaken, out) if move.shaken else out

        return Op(self.family, forward, self._op.rules)

    def _aligned(self, out: Any) -> Any:
        """A nearby decomposition, with the order and the signs that the run's decisions were made for."""
        if not isinstance(out, tuple):
            return out
        if self.family == "svd":
            (u, s, vh), k = out, self.values.shape[-1]
            u, vh = u.copy(), vh.copy()
            signs = _signs(adjoint(vh[..., :k, :]), self.right)
            u[..., :k] *= signs
            vh[..., :k, :] *= transposed(signs)
            return rebuild(out, [u, s, vh])
        values, vectors = out
        if self.family == "eig":
            order = np.argmax(matched(values, self.values)[..., None] == values[..., None, :], -1)
            values = np.take_along_axis(values, order, -1).astype(self.values.dtype, casting="same_kind")
            vectors = np.take_along_axis(vectors, order[..., None, :], -1).astype(self.left.dtype)
        return rebuild(out, [values, vectors * _signs(vectors, self.right)])


def _joined(near: np.ndarray) -> np.ndarray:
    """Neighbours of neighbours belong to the group too."""
    while not np.array_equal(wider := (near * np.float32(1)) @ (near * np.float32(1)) > 0, near):
        near = wider
    return near


def _uneven(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    sizes = rng.uniform(0.2, 0.5, shape)
    return sizes * (np.exp(2j * np.pi * rng.random(shape)) if dtype.kind == "c" else rng.choice([-1.0, 1.0], shape))


def _shaken(x: Value) -> Value:
    errors = 16 * precision(x) * _uneven(np.random.default_rng(0), x.shape, x.real.dtype)
    return x + x * device.module_of(x).asarray(errors, x.real.dtype)


def _signs(vectors: Value, duals: Value) -> Value:
    """Factors that make the columns point as the earlier ones did, and keep the handedness of a real basis."""
    overlap = duals @ vectors
    signs = np.where(np.real(np.diagonal(overlap, 0, -2, -1)) < 0, -1, 1).astype(vectors.real.dtype)[..., None, :]
    if vectors.dtype.kind != "c" and vectors.size:
        doubtful = np.argmin(np.abs(np.diagonal(overlap, 0, -2, -1)), -1)[..., None, None]
        mirrored = (np.linalg.slogdet(overlap * signs)[0] < 0)[..., None, None]
        signs = np.where(mirrored & (device.module_of(signs).arange(signs.shape[-1]) == doubtful), -signs, signs)
    return signs


class Rerun(NamedTuple):
    """`ends` has the new step, and `values` the new value, of some rows of the first tape."""

    graph: Graph
    ends: dict[int, Step | None]
    values: dict[int, Value]


class Original:
    """What every rerun takes from the run: its spectra, and its masks and signs, which are held as its branches are."""

    def __init__(self, graph: Graph, rows: Collection[int]) -> None:
        self.graph, self.rows, tape = graph, set(rows), graph.tape
        self.spectra: dict[int, Spectrum] = {}
        self.held: dict[int, Value] = {}
        self.values: dict[int, Value] = {}
        tape.checkpoints.close()
        revisit(tape, self._note)
        self.moved = descendants(tape, list(map(tape.step, self.spectra)), graph.end)

    def _note(self, step: Step) -> None:
        if step.op in DECOMPOSITIONS and step in self.graph.feeding and step.live:
            self.spectra[step.index] = Spectrum(step)
        elif step.op.kind is Kind.FLAT and step.op is not DECIDE and step.tape.is_general(step.index):
            self.held[step.index] = snapshot(step.out)
        if step.index in self.rows:
            self.values[step.index] = snapshot(step.out)

    def rerun(self, move: Move) -> Rerun:
        """The caller releases the new tape."""
        old, tape = self.graph.tape, Tape(sys._getframe())
        Checkpoints(tape)
        old.checkpoints.forget()
        try:
            with using(tape), boxes(), np.errstate(all="ignore"):
                made = {name: argument(name, old.step(leaf.index).out) for name, leaf in self.graph.leaves.items()}
                given = {self.graph.leaves[name].index: x for name, (_, x) in made.items()}
                ends, values = interruptibly(_Moving(self, given, move).results)
            tape.finish()
        except BaseException:
            tape.release()
            raise
        return Rerun(Graph(tape, 0, {name: leaf for name, (leaf, _) in made.items()}, None), ends, values)


class _Moving(Retracing):
    def __init__(self, original: Original, leaves: dict[int, Value], move: Move) -> None:
        super().__init__(original.graph.tape, leaves)
        self._original, self._move = original, move

    def results(self) -> tuple[dict[int, Step | None], dict[int, Value]]:
        ends, values = {}, {}
        for step in self.retraced(max(self._original.rows) + 1):
            if step.index in self._original.rows:
                value = self.value(step.index)
                ends[step.index], values[step.index] = step_of(value), copied(plain(value))
        return ends, values

    def retrace(self, step: Step) -> None:
        op, index, original = step.op, step.index, self._original
        if original.held.get(index) is not None:
            self.values[index] = nested_map(lambda x: adopt(copied(x)), original.held[index])
        elif step not in original.moved or op.structural or len(step.args) != step.count:
            super().retrace(step)
        elif op in GUARDS:
            self.values[index] = COPY(self.value(step.parent(0)))
        else:
            args = [adopt(x) if step.parent(k) < 0 else self.value(step.parent(k)) for k, x in enumerate(step.args)]
            if (spectrum := original.spectra.get(index)) is not None:
                shift, dtype = spectrum.shift(self._move), np.result_type(args[0].dtype, 1.0)
                args = [args[0] + (shift if dtype.kind == "c" else np.real(shift)).astype(dtype)]
                op = spectrum.op(self._move)
            self.values[index] = op.run(op.forward, args, step.options)
