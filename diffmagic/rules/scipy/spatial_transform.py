"""Rotations. SciPy's Python is followed, and each compiled function takes the gradient of its equal in Python.

The formulas here are for those that take a shortcut, or pass through a singularity, where the rotation is smooth.
A quaternion's scalar part comes last.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.compat import RIGID, ROTATIONS, rigid_functions, rotation_backends
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Unsupported, constant
from diffmagic.dispatch.effects import silenced, untraced
from diffmagic.dispatch.registry import implements, words
from diffmagic.rules.scipy._following import followed, follows_scipy
from diffmagic.rules.scipy._formulas import array, checked

_AS_WRITTEN = words("""
    apply as_davenport as_euler as_matrix as_mrp as_quat compose_quat from_davenport from_euler from_mrp from_quat inv
    magnitude
""")
_SMALL = 1e-4  # below this square of an angle, four terms of a series are exact to rounding


def _dot(a: Any, b: Any) -> Any:
    return np.sum(a * b, -1, keepdims=True)


def _outer(quat: Any) -> Any:
    return quat[..., :, None] * quat[..., None, :]


def from_rotvec(rotvec: Any, degrees: bool = False) -> Any:
    half = array(rotvec) * (np.pi / 360 if degrees else 0.5)
    square = _dot(half, half)
    small = plain(square) < _SMALL
    angle = np.sqrt(np.where(small, 1, square))
    sinc = np.where(small, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), np.sin(angle) / angle)
    cosine = np.where(small, 1 - square / 2 * (1 - square / 12 * (1 - square / 30)), np.cos(angle))
    return np.concatenate([half * sinc, cosine], -1)


def as_rotvec(quat: Any, degrees: bool = False) -> Any:
    # The canonical sign: the first entry that isn't zero is positive, if the scalar part is read first.
    quat = quat * np.sign(np.sign(plain(quat)) @ [4, 2, 1, 8])[..., None]
    vector, scalar = quat[..., :3], quat[..., 3:]
    square = _dot(vector, vector)
    small = plain(square) < _SMALL
    sine, cosine = np.sqrt(np.where(small, 1, square)), np.where(small, scalar, 1)
    ratio = square / cosine**2
    series = (1 - ratio * (1 / 3 - ratio * (1 / 5 - ratio / 7))) / cosine
    return vector * np.where(small, series, np.arctan2(sine, scalar) / sine) * (360 / np.pi if degrees else 2)


def pow(value: Any, quat: Any, n: Any) -> Any:
    found = from_rotvec(n * as_rotvec(quat))
    return found * np.sign(_dot(plain(found), value))


def _leading(matrix: Any, quat: Any) -> Any:
    """The leading eigenvector, by Rayleigh's iteration from its value. The other eigenvalues may be equal."""
    for _ in range(2):
        top = np.sum(matrix * _outer(quat), (-2, -1), keepdims=True)
        try:  # the outer product makes the system regular, and only changes the solution's length
            quat = np.linalg.solve(top * (np.eye(4) + _outer(quat)) - matrix, quat[..., None])[..., 0]
        except np.linalg.LinAlgError:
            raise Unsupported("the best rotation isn't unique") from None
        quat = quat / np.sqrt(_dot(quat, quat))
    return quat


def _nearest(matrix: Any, quat: Any) -> Any:
    """The quaternion of the rotation that is nearest to a matrix, by Davenport's method."""
    mirror = np.swapaxes(matrix, -1, -2)
    trace, twist = np.trace(matrix, 0, -2, -1)[..., None, None], (matrix - mirror)[..., [2, 0, 1], [1, 2, 0]]
    upper = np.concatenate([matrix + mirror - trace * np.eye(3), twist[..., None]], -1)
    return _leading(np.concatenate([upper, np.concatenate([twist[..., None, :], trace], -1)], -2), quat)


def from_matrix(value: Any, matrix: Any, assume_valid: bool = False) -> Any:
    """SciPy skips the projection for a matrix that is orthogonal, but not for its neighbours."""
    if assume_valid:
        return followed(rotation_backends()[1].from_matrix)(matrix, assume_valid=True)
    return _nearest(array(matrix), value)


def mean(value: Any, quat: Any, weights: Any = None, axis: Any = None) -> Any:
    terms = _outer(quat) if weights is None else _outer(quat) * array(weights)[..., None, None]
    axes = range(quat.ndim - 1) if axis is None else np.ravel(constant(axis))
    return _leading(np.sum(terms, tuple({int(each) % (quat.ndim - 1) for each in axes})), value)


def align_vectors(value: Any, a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False) -> Any:
    python, a, b = rotation_backends()[1], array(a, 2), array(b, 2)
    weights = np.ones(len(a)) if weights is None else array(weights)
    if len(a) == 1 or np.isinf(plain(weights)).any():
        quat, distance, _ = followed(python.align_vectors)(a, b, weights)
        quat = np.reshape(quat, value[0].shape)
        return quat * np.sign(_dot(plain(quat), value[0])), distance - plain(distance) + value[1], None
    profile = (weights[:, None] * a).T @ b
    quat = _nearest(profile, value[0])
    matrix = np.reshape(followed(python.as_matrix)(quat), (3, 3))
    misses = a - b @ matrix.T
    square = weights @ np.sum(misses**2, 1)
    distance = np.sqrt(square) if plain(square) else np.linalg.norm(np.sqrt(plain(weights))[:, None] * misses)
    distance = distance - plain(distance) + value[1]  # SciPy's loses its digits as the fit gets close
    if not return_sensitivity:
        return quat, distance, None
    stretch = profile @ matrix.T
    return quat, distance, np.mean(weights) * np.linalg.inv(np.trace(stretch) * np.eye(3) - stretch)


def reduce(value: Any, quat: Any, left: Any = None, right: Any = None) -> Any:
    compose = followed(rotation_backends()[1].compose_quat)
    quat = quat if right is None else compose(quat, right[value[2]])
    return quat if left is None else compose(left[value[1]], quat), None, None


def _stands_for(compiled: Any, formula: Callable[..., Any], with_value: bool = False) -> None:
    """Like `defines`, for a function that may return Cython's views of memory in place of arrays."""

    def as_array(part: Any) -> Any:
        return np.asarray(part) if hasattr(part, "suboffsets") else part

    @implements(compiled)
    def rule(*args: Any, **kwargs: Any) -> Any:
        value = nested_map(as_array, untraced(compiled, *args, **kwargs))
        with silenced():
            return checked(formula(*[value] * with_value, *args, **kwargs), value)


def _register(compiled: Any, python: Any) -> None:
    follows_scipy("spatial.transform")
    implements(compiled.setitem)(followed(python.setitem))
    for name in _AS_WRITTEN.intersection(vars(compiled), vars(python)):
        _stands_for(getattr(compiled, name), followed(getattr(python, name)))
    for module in (compiled, python):
        for formula in (from_rotvec, as_rotvec):
            _stands_for(getattr(module, formula.__name__), formula)
        for guided in (align_vectors, from_matrix, mean, pow, reduce):
            _stands_for(getattr(module, guided.__name__), guided, with_value=True)


if ROTATIONS.holds:
    _register(*rotation_backends())
if ROTATIONS.holds and RIGID.holds:
    for _compiled, _python in rigid_functions():
        _stands_for(_compiled, followed(_python))
