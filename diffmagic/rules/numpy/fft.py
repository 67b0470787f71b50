"""Discrete Fourier transforms. The matrix of each is symmetric, so its rule is the same transform of the gradient."""

from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.op import Op, Unsupported, asarray, constant
from diffmagic.dispatch.registry import defines, implements
from diffmagic.rules.numpy._arrays import bound
from diffmagic.rules.numpy.reductions import axes_of

_OPPOSITE: dict[Any, Any] = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}
# For each family: whether its exponent is positive, and which of its two sides holds only half of a spectrum.
_FAMILIES = {
    "fft": (False, None),
    "ifft": (True, None),
    "rfft": (False, "result"),
    "ihfft": (True, "result"),
    "hfft": (False, "argument"),
    "irfft": (True, "argument"),
}


def resized(a: Any, shape: Any) -> Any:
    """`a`, cut or padded with zeros at the end of each axis."""
    a = a[tuple(map(slice, shape))]
    for axis, (have, wanted) in enumerate(zip(a.shape, shape, strict=True)):
        if have < wanted:
            zeros = module_of(a).zeros((*a.shape[:axis], wanted - have, *a.shape[axis + 1 :]), a.dtype)
            a = np.concatenate([a, zeros], axis)
    return a


def covered_axes(ndim: int, lengths: Any, axes: Any) -> tuple[int, ...]:
    """The axes of a transform that was given these lengths and axes, either of which may be None."""
    if axes is None:
        return tuple(range(0 if lengths is None else ndim - np.size(lengths), ndim))
    try:
        return axes_of(tuple(np.ravel(axes).tolist()), ndim)
    except ValueError:
        raise Unsupported("its rule doesn't cover an axis that is given twice") from None


def _transposed(g: Any, family: str, shape: tuple[int, ...], lengths: Any, axes: Any, norm: Any) -> Any:
    positive, half = _FAMILIES[family]
    if not axes:
        return g
    sizes = [g.shape[axis] for axis in axes]
    if half == "result":
        last = None if lengths is None else np.ravel(lengths)[-1]
        sizes[-1] = shape[axes[-1]] if last in (None, -1) else int(last)
    if half != "argument":
        return resized((np.fft.ifftn if positive else np.fft.fftn)(g, sizes, axes, norm), shape)
    spectrum = np.fft.rfftn(g, sizes, axes, _OPPOSITE[norm] if positive else norm)
    frequencies = module_of(g).arange(sizes[-1] // 2 + 1).reshape((-1,) + (1,) * (g.ndim - 1 - axes[-1]))
    copies = (2 - (2 * frequencies % sizes[-1] == 0)).astype(g.dtype)  # most entries stand for their mirror image too
    return resized(copies * (np.conj(spectrum) if positive else spectrum), shape)


def _transform(func: Any, family: str) -> None:
    op = Op(
        func.__name__,
        lambda x, shape, axes, settings: func(x, *settings),
        [lambda g, out, x, shape, axes, settings: _transposed(g, family, shape, settings[0], axes, settings[2])],
    )

    @implements(func)
    def transform(*args: Any, **kwargs: Any) -> Any:
        given = bound(func, args, kwargs)
        x, settings = asarray(given.args[0]), constant(given.args[1:4])  # `overwrite_x` and `workers` change nothing
        if given.arguments.get("out") is not None or given.arguments.get("plan") is not None:
            raise Unsupported
        return op(x, shape=np.shape(x), axes=covered_axes(np.ndim(x), *settings[:2]), settings=settings)


def register(module: Any) -> None:
    """Give rules to the transforms of `numpy.fft`, or of a module that follows it."""
    for family in _FAMILIES:
        for suffix in ("", "2", "n"):
            if hasattr(module, family + suffix):
                _transform(getattr(module, family + suffix), family)
    for func in (module.fftfreq, module.rfftfreq):
        defines(func)(lambda n, d=1.0, func=func, **_: func(constant(n)) / d)


register(np.fft)
