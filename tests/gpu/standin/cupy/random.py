"""CuPy's generators. As on a device, their state can't be read or set."""

import functools

import numpy as np

from cupy import _array, _machine

_SAME = {"random": "random_sample", "sample": "random_sample", "ranf": "random_sample"}


def _draw(name, args, kwargs):
    rng, *args = args
    _machine.machine.library_call()
    if name == "seed":
        return rng._host.seed(*args, **kwargs)
    if name == "shuffle":
        return rng._host.shuffle(_array.operand(args[0]))
    dtype, out = kwargs.pop("dtype", None), kwargs.pop("out", None)
    if out is not None:
        kwargs["size"] = out.shape
    if name == "choice" and kwargs.get("size") is None:
        raise NotImplementedError("choice() without specifying size is not supported yet")
    convert = (
        _array.operand
        if name in ("normal", "lognormal")
        else lambda x: x if type(x) in _array.SCALARS else _array.upload(x)
    )
    args = [convert(arg) for arg in args]
    kwargs = {k: v if k in ("size", "method") or v is None else convert(v) for k, v in kwargs.items()}
    if name == "multivariate_normal":
        size = () if kwargs.get("size") is None else np.atleast_1d(kwargs["size"])
        value = args[0] + rng._host.standard_normal((*size, len(args[0]))) @ np.linalg.cholesky(args[1]).T
    else:
        value = getattr(rng._host, name)(*args, **kwargs)
    if type(out) is _array.ndarray:
        out._host[...] = value
        return out
    return _array.hold(np.array(value, dtype))


class RandomState:
    def __init__(self, seed=None):
        self._host = np.random.RandomState(seed)


class Generator:
    def __init__(self, seed=None):
        self._host = np.random.default_rng(seed)


def default_rng(seed=None):
    return Generator(seed)


_shared = [RandomState()]


def _shared_draw(name, args, kwargs):
    return _draw(_SAME.get(name, name), [_shared[0], *args], kwargs)


def get_random_state():
    return _shared[0]


def set_random_state(rs):
    _shared[0] = rs


for _cls in (RandomState, Generator):
    for _name, _entry in _machine.SNAPSHOT[f"{__name__}.{_cls.__name__}"].items():
        setattr(
            _cls, _name, _machine.with_signature(_name, _entry, lambda a, k, name=_name: _draw(name, a, k), __name__)
        )
for _name, _entry in _machine.SNAPSHOT[__name__].items():
    if hasattr(RandomState, _SAME.get(_name, _name)) or _name == "multinomial":
        globals()[_name] = _machine.with_signature(_name, _entry, functools.partial(_shared_draw, _name), __name__)
