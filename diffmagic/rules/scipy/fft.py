"""`scipy.fft`: NumPy's Fourier transforms under other names, and the cosine and sine transforms."""

from typing import Any

import numpy as np
import scipy.fft

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, constant
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.rules.numpy._arrays import bound
from diffmagic.rules.numpy.fft import covered_axes, register, resized
from diffmagic.rules.numpy.moves import moves

register(scipy.fft)
moves(scipy.fft.fftshift, "x")
moves(scipy.fft.ifftshift, "x")

_PARTNER = {1: 1, 2: 3, 3: 2, 4: 4}
# Without `orthogonalize`, a transform weights these entries of its argument by half as much as the others.
_HALVED = {("dct", 1): [0, -1], ("dct", 3): [0], ("dst", 3): [-1]}


def _weights(family: str, kind: int, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    total: Any = np.float32(1)
    for axis in axes:
        line = np.ones(shape[axis], np.float32)
        line[_HALVED.get((family, kind), [])] = 0.5
        total = total * line.reshape((-1,) + (1,) * (len(shape) - 1 - axis))
    return total


def _real_rule(g: Any, out: Any, x: Any, name: str, type: int, axes: Any, norm: Any, orthogonalize: bool) -> Any:
    """Apart from those weights, the matrices of types 2 and 3 are each other's transposes, and the rest symmetric."""
    settings = {"name": name, "type": _PARTNER[type], "axes": axes, "norm": norm, "orthogonalize": orthogonalize}
    if orthogonalize:
        return _REAL(g, **settings)
    family, kind = (name[1:], _PARTNER[type]) if name[0] == "i" else (name, type)
    after, before = (_weights(family, each, g.shape, axes) for each in (kind, _PARTNER[kind]))
    return after * _REAL(g / before, **settings)


_REAL = Op("cosine or sine transform", lambda x, name, **rest: getattr(scipy.fft, f"{name}n")(x, **rest), [_real_rule])


def _real_transform(func: Any, name: str) -> None:

    @implements(func)
    def transform(*args: Any, **kwargs: Any) -> Any:
        given = bound(func, args, kwargs)
        x, (kind, lengths, axes, norm) = asarray(given.args[0]), constant(given.args[1:5])
        orthogonalize = given.arguments["orthogonalize"]
        value = func(plain(x), kind, lengths, axes, norm, orthogonalize=orthogonalize)
        formula = _REAL(
            resized(x, value.shape),
            name=name,
            type=kind,
            axes=covered_axes(x.ndim, lengths, axes),
            norm=norm,
            orthogonalize=norm == "ortho" if orthogonalize is None else orthogonalize,
        )
        return tie(formula, value)


for _name in ("dct", "idct", "dst", "idst"):
    _real_transform(getattr(scipy.fft, _name), _name)
    _real_transform(getattr(scipy.fft, f"{_name}n"), _name)
