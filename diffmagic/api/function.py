"""`CellFunction`: a cell that can be called again, at other values of its parameters."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Never

import numpy as np

from diffmagic.capture.state.assign import assigned
from diffmagic.capture.state.parameters import Parameters, number_kind
from diffmagic.core import device
from diffmagic.core.values import is_array
from diffmagic.model import paths, tree
from diffmagic.model.findings import DiffmagicError, Finding, listed, warn
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import aligned
from diffmagic.model.results import Gradients, noted
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.outputs import by_output, value_by_output


class CellFunction:
    """A `%%grad` cell as a function of its parameters, made by `--function NAME`.

    Each method takes new values for top-level parameter names as keywords, and changes nothing in the notebook.
    For SciPy, use `minimize(f.flat, f.x0, jac=True)` and then `f.unflatten(result.x)`.
    """

    def __init__(self, objective: Objective, as_jacobian: bool = False, strict: bool = False) -> None:
        self._objective, self._as_jacobian, self._strict = objective, as_jacobian, strict

    def __repr__(self) -> str:
        names = [paths.spell(path) for path in self._objective.declared or ()]
        return f"<CellFunction of {listed(names, 8) if names else 'the floats that its cell reads'}>"

    def __call__(self, /, *wrong: Never, **values: Any) -> Any:
        """The loss."""
        _by_name_only(wrong)
        with self._at(values):
            return value_by_output(self._objective, self._objective.value())

    def grad(self, /, *wrong: Never, **values: Any) -> Gradients:
        """The gradients, as the cell's magic gives them."""
        _by_name_only(wrong)
        return self._gradients(values, self._as_jacobian)

    def jacobian(self, /, *wrong: Never, **values: Any) -> Gradients:
        """For each parameter, an array of the result's shape followed by the parameter's."""
        _by_name_only(wrong)
        return self._gradients(values, True)

    def hessian(self, /, *wrong: Never, **values: Any) -> np.ndarray:
        """The matrix of second derivatives, in the layout of `x0`."""
        _by_name_only(wrong)
        return self._second(None, values)

    def hvp(self, v: Any, /, **values: Any) -> np.ndarray:
        """The Hessian times `v`, which has the layout of `x0`."""
        return self._second(v, values)

    @property
    def x0(self) -> np.ndarray:
        """The parameters as one vector: the leaves in the table's order, with complex entries as pairs."""
        values = self._objective.parameters().values()
        flat: np.ndarray = Flattening(values).join(values)
        return flat

    def flat(self, x: Any) -> tuple[float, np.ndarray]:
        """The loss and its gradient at `x`, both in the layout of `x0`."""
        if self._as_jacobian:
            raise DiffmagicError("flat needs a scalar cell. For residuals use %%fit, or call f(**f.unflatten(x)).")
        with self._objective.exclusive():
            parameters = self._objective.parameters()
            layout = Flattening(parameters.values())
            gradients = self._objective.gradients_at(parameters, layout.split(x))
        self._raise_or_warn(gradients.findings)
        return device.number(gradients.value), layout.join(gradients)

    def unflatten(self, x: Any) -> dict[str, Any]:
        """A vector in the layout of `x0` as a dict by top-level name, which suits `f(**values)`."""
        parameters = self._objective.parameters()
        parts = {node.leaf: node.value for node in parameters.tree.nodes()} | Flattening(parameters.values()).split(x)
        return {name: node.build(parts.__getitem__, keep=True) for name, node in parameters.tree.children.items()}

    def freeze(self) -> Any:
        """A function of the flat vector with its own copy of all that the cell reads. It can be pickled."""
        from diffmagic.api.frozen import frozen  # SciPy's sparse package is slow to import

        return frozen(self._objective, self._as_jacobian, self._strict)

    def _gradients(self, values: dict[str, Any], as_jacobian: bool) -> Gradients:
        gradients = self._objective.at_once(lambda parameters: _by_leaf(parameters, values), as_jacobian)
        if gradients is None:
            with self._objective.exclusive():
                parameters = self._objective.parameters(afresh=True)
                given = _by_leaf(parameters, values)
                gradients = self._objective.gradients_at(parameters, given, as_jacobian)
            gradients._details.values |= {name: noted(value) for name, value in given.items() if name in gradients}
        if self._strict:
            self._raise_or_warn(gradients.findings)
        return by_output(self._objective, gradients)

    def _second(self, direction: Any, values: dict[str, Any]) -> np.ndarray:
        with self._at(values):
            matrix, findings = self._objective.second(direction)
        self._raise_or_warn(findings, kinks=True)
        return matrix

    def _raise_or_warn(self, findings: Sequence[Finding], kinks: bool = False) -> None:
        """For results that are bare numbers, and so can't carry their findings."""
        for finding in findings:
            if finding.severity == "warning" and self._strict:
                raise DiffmagicError(finding)
        warn(findings, kinks)

    @contextlib.contextmanager
    def _at(self, values: dict[str, Any]) -> Iterator[None]:
        with self._objective.exclusive():
            parameters = self._objective.parameters(afresh=True)
            with assigned(self._objective.cell, parameters, _by_leaf(parameters, values)):
                yield


def _by_name_only(arguments: tuple[Any, ...]) -> None:
    if arguments:
        raise TypeError(
            "A CellFunction takes its parameters by name, as in f(W=other). For a flat vector x, use f.flat(x), which "
            "gives the loss and the gradient, or pass **f.unflatten(x)."
        )


def _by_leaf(parameters: Parameters, values: dict[str, Any]) -> dict[str, Any]:
    """New values for top-level names, as new values for their leaves."""
    given: dict[str, Any] = {}
    for name in values:
        if name not in parameters.tree.children:
            known = listed(list(parameters.tree.children), 8)
            raise DiffmagicError(f"{name} is not a parameter of this cell. Its parameters are {known}.")
    for leaf in parameters.leaves:
        for path in (leaf.path, *leaf.aliases):
            if len(path) == 1 and type(values.get(path[0])) is float is type(leaf.value):
                given[leaf.name] = values[path[0]]
            elif path[0] in values:
                value: Any = values
                try:
                    for key in path:
                        value = tree.get(value, key)
                except (LookupError, AttributeError, TypeError):
                    raise DiffmagicError(f"The value given for {path[0]} has nothing at {paths.spell(path)}.") from None
                value = aligned(labels_at(leaf.name), value, f"The value given for {leaf.name}", leaf.name)
                if isinstance(value, list | tuple) or (is_array(leaf.value) and not is_array(value)):
                    value = np.asarray(value)
                if number_kind(value) is None:
                    raise DiffmagicError(f"The value given for {leaf.name} is not a number or an array of numbers.")
                given[leaf.name] = value
    return given
