"""`FrozenFunction`: a private copy of a cell, as a function of the flat vector with SciPy's signatures."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from diffmagic.api.calls import Call
from diffmagic.api.function import CellFunction
from diffmagic.api.products import pulled, pushed
from diffmagic.capture.state.assign import assigned
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core import device, randomness
from diffmagic.core.nests import plain
from diffmagic.diagnose.careful import weights
from diffmagic.model.findings import DiffmagicError
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.recording import turn
from diffmagic.run.repeats import silenced
from diffmagic.run.shipping import pack, unpack
from diffmagic.run.workers import Repeated


def frozen(objective: Objective, as_jacobian: bool, strict: bool) -> "FrozenFunction":
    draws = list(map(randomness.get_state, randomness.shared_generators()))
    return FrozenFunction(_packed(objective), draws, as_jacobian, strict)


def _packed(objective: Objective) -> bytes:
    with turn():
        objective = copy.copy(objective)
        objective.meter = None
        return pack(objective, alone=True)


class FrozenFunction:
    """Made by `CellFunction.freeze()`. It reads only its own copies, and draws the same random numbers in each call.

    Use `minimize(g, g.x0, jac=g.jac)`, or for a cell that ends in an array `least_squares(g, g.x0, g.jac)`.
    """

    def __init__(self, packed: bytes, draws: list[Any], as_jacobian: bool, strict: bool) -> None:
        self._objective, self._settings = unpack(packed), (draws, as_jacobian, strict)
        self._function = CellFunction(self._objective, as_jacobian, strict)
        self._parameters = self._objective.parameters()
        self._layout = Flattening(self._parameters.values())
        self._objective.walk(snapshot := Snapshot())
        if snapshot.iterators:
            raise DiffmagicError(
                f"The cell reads a {type(snapshot.iterators[0]).__name__}, which its first call would use up, so it "
                "can't be frozen. Make it inside the cell, or turn it into a list."
            )
        self._generators = snapshot.generators
        self._several: bool | None = None  # whether the result is a vector

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenFunction, (_packed(self._objective), *self._settings)

    def __repr__(self) -> str:
        return f"<frozen {repr(self._function)[1:]}"

    @property
    def x0(self) -> np.ndarray:
        """The parameters as they were when the function was frozen."""
        flat: np.ndarray = self._layout.join(self._layout.values)
        return flat

    def unflatten(self, x: Any) -> dict[str, Any]:
        """A vector in the layout of `x0` as a dict by top-level name. It shares nothing with this function."""
        with turn():
            return copy.deepcopy(self._function.unflatten(x))

    def __call__(self, x: Any) -> Any:
        """The loss as a float, or the entries of an array as a flat vector."""
        with self._at(x):
            value = np.asarray(device.to_host(self._objective.value()), float)
        self._several = value.size != 1 or (value.ndim > 0 and self._settings[1])
        return value.ravel() if self._several else value.item()

    def jac(self, x: Any) -> np.ndarray:
        """The gradient of a loss, or a matrix with a row for each entry of `self(x)`."""
        several = self._is_vector(x)
        with self._at(x):
            found = self._objective.gradients(as_jacobian=several)
        self._function._raise_or_warn(found.findings)
        flat: np.ndarray = self._layout.join(found, np.shape(found.value) if several else ())
        return flat.reshape(np.size(found.value), self._layout.size) if several else flat

    def hess(self, x: Any) -> np.ndarray:
        """The matrix of a loss's second derivatives."""
        with self._at(x):
            return self._function.hessian()

    def hessp(self, x: Any, v: Any) -> np.ndarray:
        """The Hessian at `x` times `v`, without the matrix."""
        with self._at(x):
            return self._function.hvp(v)

    def linearize(self, x: Any) -> LinearOperator:
        """The Jacobian at `x`. Each product runs the cell; only over batches or samples is the matrix formed."""
        x = self._layout.check(x).copy()
        if isinstance(self._objective, Repeated):
            return aslinearoperator(np.atleast_2d(self.jac(x)))
        with silenced():
            rows = np.size(self(x))

        def by_parts(product: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
            def apply(v: np.ndarray) -> np.ndarray:
                v = np.ravel(v)
                return product(x, v.real) + 1j * product(x, v.imag) if np.iscomplexobj(v) else product(x, v)

            return apply

        return LinearOperator((rows, x.size), by_parts(self._forward), by_parts(self._backward), dtype=float)

    def _forward(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        with self._call(x) as (call, value):
            seed = weights(device.module_of(value).ones(np.shape(value), bool)[()])
            gradients, findings, spectra = pulled(call, {"result": seed})
            parts = self._layout.split(v)
            directions = {name: leaf.like[2].asarray(parts[name])[()] for name, leaf in call.leaves.items()}
            tangent = pushed(call, directions, gradients, spectra).get("result")
            found = np.zeros(np.size(value)) if tangent is None else np.array(device.to_host(tangent), float).ravel()
        self._function._raise_or_warn(findings)
        return found

    def _backward(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        with self._call(x) as (call, value):
            seed = device.module_of(value).array(u.reshape(np.shape(value)), np.result_type(value, 1.0))[()]
            gradients, findings, _ = pulled(call, {"result": seed})
            found: np.ndarray = self._layout.join(gradients)
        self._function._raise_or_warn([f for f in findings if f.kind != "zero"])  # the weights may be the cause
        return found

    def _is_vector(self, x: Any) -> bool:
        if self._several is None:
            with silenced():
                self(x)
        return bool(self._several)

    @contextlib.contextmanager
    def _call(self, x: np.ndarray) -> Iterator[tuple[Call, Any]]:
        with self._at(x), self._objective.run() as run:
            value, given = plain(run.result), run.parameters
            yield Call(run.tape, 0, False, given, run.leaves, value, None, given, {"result": (value, run.step)}), value  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _at(self, x: Any) -> Iterator[None]:
        with turn(), assigned(self._objective.cell, self._parameters, self._layout.split(x)):
            rewind = randomness.Bookmark([*self._generators, *randomness.SHARED])
            try:
                for generator, state in zip(randomness.shared_generators(), self._settings[0], strict=False):
                    randomness.set_state(generator, state)
                yield
                if self._objective.parameters().values().keys() != self._layout.values.keys():
                    raise DiffmagicError(
                        "At these values the cell uses one of its parameters as working storage, so x0 no longer "
                        "describes it. Declare only the true parameters, and freeze it again."
                    )
            finally:
                rewind()
