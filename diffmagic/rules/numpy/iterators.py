"""NumPy's iterators over arrays. The library's own iterator keeps the position."""

from typing import Any

import numpy as np

from diffmagic.core.adoption import Proxy, adopt
from diffmagic.core.nests import ATOMS, plain
from diffmagic.core.op import Unsupported, asarray, constant, fresh
from diffmagic.core.values import Array, Scalar, subview
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import traced

_COPYING = {"buffered", "common_dtype", "copy", "copy_if_overlap", "updateifcopy"}


@implements(np.ndenumerate, replayable=True)
def ndenumerate(arr: Any) -> Any:
    arr = asarray(arr)
    return ((index, arr[index]) for index in np.ndindex(arr.shape))


class _Iterator(Proxy):
    _operands: list[Any]

    def _parts(self) -> Any:
        return self._operands

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __iter__(self) -> Any:
        return self


@implements(np.broadcast)
class Broadcast(_Iterator):
    """Mostly it is only asked for its shape."""

    def __init__(self, *operands: Any) -> None:
        self._operands, self._original = list(map(asarray, operands)), np.broadcast(*plain(operands))
        self._spread: list[Any] = []

    def _arrays(self) -> list[Any]:
        self._spread = self._spread or [np.broadcast_to(each, self._original.shape) for each in self._operands]
        return self._spread

    @property
    def iters(self) -> tuple[Any, ...]:
        return tuple(each.flat for each in self._arrays())

    def __next__(self) -> Any:
        index = self._original.index
        next(self._original)
        return tuple(each[np.unravel_index(index, each.shape)] for each in self._arrays())


class Views(_Iterator):
    """An `nditer` without buffers. All that it hands out are views of its operands."""

    def __init__(self, original: Any, operands: list[Any]) -> None:
        vars(self).update(_original=original, _operands=operands)

    def _traced(self, views: Any, key: Any = slice(None)) -> Any:
        def one(operand: Any, view: Any) -> Any:
            return subview(operand, view) if type(operand) is Array else view

        operands = self._operands[key]
        if type(views) is tuple:
            return tuple(map(one, operands, views))
        return one(operands[0] if type(operands) is list else operands, views)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "copy":
            return lambda: Views(found(), self._operands)
        return self._traced(found) if name in ("value", "itviews", "operands") else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, constant(value))

    def __next__(self) -> Any:
        return self._traced(next(self._original))

    def _array(self) -> Any:
        return asarray(list(self))

    def __len__(self) -> int:
        return len(self._original)

    def __getitem__(self, key: Any) -> Any:
        return self._traced(self._original[key], key)

    def __setitem__(self, key: Any, value: Any) -> None:
        for view, each in zip(self[key], value, strict=True) if type(key) is slice else [(self[key], value)]:
            view[...] = each

    def __enter__(self) -> "Views":
        self._original.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._original.__exit__(*error)


@implements(np.nditer, always=True, replayable=True)  # a constant operand may be written to
def nditer(op: Any, flags: Any = None, op_flags: Any = None, *args: Any, **kwargs: Any) -> Views:
    if _COPYING.intersection(_words([flags, op_flags])):
        raise Unsupported("its buffers are copies; leave out the flags that ask for them")
    given = list(op) if isinstance(op, list | tuple) else [op]
    operands = [traced(np.asarray)(each) if type(each) in (Scalar, list, tuple) else adopt(each) for each in given]
    if not all(type(each) is np.ndarray or type(each) in ATOMS for each in plain(operands)):
        raise Unsupported("it needs NumPy's own arrays")
    original = np.nditer(plain(operands), flags, op_flags, *constant(args), **constant(kwargs))
    made = (fresh(own) if each is None else each for each, own in zip(operands, original.operands, strict=True))
    return Views(original, list(made))


def _words(flags: Any) -> list[Any]:
    return [word for each in flags for word in _words(each)] if isinstance(flags, list | tuple) else [flags]
