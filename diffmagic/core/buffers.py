"""Adjoints that a sweep owns, and fitting a rule's result to its argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import machine
from diffmagic.core.blocks import summed_to
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.forms import SCALAR_LIKES, Key, Kind, Like, Value
from diffmagic.core.layout import Layout, lay
from diffmagic.core.nests import plain
from diffmagic.core.op import fresh
from diffmagic.core.tape import Step
from diffmagic.model.findings import DiffmagicError, Finding


class Buffer:
    """An adjoint that the sweep owns, and so may change in place. `root` says how it lies in `flat`, if that is set."""

    def __init__(self, array: Value, flat: Value = None, root: Value = None) -> None:
        self.array, self.flat, self.root = array, flat, root

    def at(self, path: Sequence[Any], like: Like) -> tuple[Any, Layout | None]:
        """The part that `path` leads to, and the path's layout."""
        target, layout = self.array, None
        for key in path:
            if type(key) is Layout:
                layout = key
                if self.root != key.root:
                    self._arrange(key, like)
                target = key.over(self.flat)
            else:
                target = target[key]
        return target, layout

    def _arrange(self, layout: Layout, like: Like) -> None:
        old, self.root = self.array, layout.root
        if layout.in_c_order and machine.is_doubles(old):
            self.flat = old.reshape(-1)
            return
        self.flat = fresh(like[2].zeros(layout.length, like[1]))
        self.array = lay(self.flat, *layout.root)
        if old is not None:
            self.array[...] = old


def distinct(flat: Value, target: Value, path: Sequence[Any], key: Key, g: Value) -> tuple[Any, Any, Any]:
    """Turn an addition into a view that repeats entries into one that counts each repeat."""
    layout: Layout = path[0]
    module = module_of(flat)
    places = lay(module.arange(layout.length), layout.offset, layout.shape, layout.strides)
    for index in path[1:] if key is None else (*path[1:], key):
        places = places[index]
    broadcast = tuple(axis for axis, stride in enumerate(getattr(places, "strides", ())) if stride == 0)
    if broadcast and places.size:
        g = np.sum(g, axis=broadcast)
        places = places[tuple(0 if axis in broadcast else slice(None) for axis in range(places.ndim))]
    return getattr(flat, layout.part) if layout.part else flat, module.asarray(places), g


def fit(g: Value, like: Like, giver: Step | None) -> Value:
    """Undo broadcasting, and restore the realness and the dtype."""
    shape, dtype, _ = like
    raw = plain(g)
    have = getattr(raw, "shape", ())
    if have != shape:
        extra = len(have) - len(shape)
        if extra < 0 or [n for n, m in zip(shape, have[extra:], strict=True) if n != 1 and n != m]:
            name, spans = (giver.op.name, giver.spans()) if giver else ("the seed", ())
            message = f"the rule for {name} gave a gradient of shape {have} for a value of shape {shape}"
            hint = "a rule must return an array of its argument's shape"
            raise DiffmagicError(Finding("rule", "error", (), message, hint, "", spans))
        g = summed_to(g, shape)
        raw = plain(g)
    if not hasattr(raw, "dtype"):
        g = np.float64(1) * g
        raw = plain(g)
    if raw.dtype != dtype:
        if raw.dtype.kind == "c" and dtype.kind != "c":
            g = g.real
        g = g.astype(dtype)
    return g


def takes_device_gradient(step: Step) -> bool:
    """Arithmetic on host numbers leaves its gradient on the device, so that a step such as `dt * k` needn't wait."""
    op = step.op
    arithmetic = op.elementwise and (op.name == "cast" or getattr(np, op.name, None) is op.forward)
    numbers = type(step.out) in SCALAR_LIKES and not any(type(arg) in MODULES for arg in step.args)
    return numbers and (arithmetic or op.kind is Kind.LEAF)


def spread(g: Value, shape: tuple[int, ...]) -> Value:
    """`np.broadcast_to`, which for a number takes longer than most rules."""
    if issubclass(type(g), np.generic):
        return np.ndarray(shape, g.dtype, g, 0, (0,) * len(shape))
    if type(g) is np.ndarray and g.flags.c_contiguous and g.ndim == len(shape) and g.size:
        strides = [stride if n > 1 else 0 for stride, n in zip(g.strides, g.shape, strict=True)]
        return np.ndarray(shape, g.dtype, g.data.toreadonly(), 0, strides)
    return np.broadcast_to(g, shape)
