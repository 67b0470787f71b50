"""CuPy's generators. A `RandomState` can only be seeded, and a `Generator` keeps its state in a device array."""

import contextlib
import functools

import numpy as np

from cupy import _array, _machine

_SAME = {"random": "random_sample", "sample": "random_sample", "ranf": "random_sample"}


def _draw(name, args, kwargs):
    rng, *args = args
    if type(rng) is RandomState:
        _machine.machine.library_call()
    if name == "seed":
        return rng._host.seed(_words(kwargs.get("seed")))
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
        with rng._drawing() as host:
            value = getattr(host, name)(*args, **kwargs)
    if type(out) is _array.ndarray:
        out._host[...] = value
        return out
    return _array.hold(np.array(value, dtype))


class RandomState:
    def __init__(self, seed=None, method=None):
        _machine.machine.library_call()
        self.method, self._host = method, np.random.RandomState(_words(seed))

    def _drawing(self):
        return contextlib.nullcontext(self._host)


def _words(seed):
    return seed if seed is None or seed < 2**32 else divmod(int(seed), 2**32)


class XORWOW:
    def __init__(self, seed=None, *, size=-1):
        self._size, self._state = size, _array.hold(np.random.SFC64(seed).state["state"]["state"].copy())

    def state(self):
        return self._state.data.ptr


class Generator:
    def __init__(self, bit_generator):
        self.bit_generator = bit_generator

    @contextlib.contextmanager
    def _drawing(self):
        bits, words = np.random.SFC64(0), self.bit_generator._state._host
        bits.state = bits.state | {"state": {"state": words}}
        yield np.random.Generator(bits)
        words[...] = bits.state["state"]["state"]


def default_rng(seed=None):
    return seed if type(seed) is Generator else Generator(seed if type(seed) is XORWOW else XORWOW(seed))


_random_states = {}


def _shared_draw(name, args, kwargs):
    return _draw(_SAME.get(name, name), [get_random_state(), *args], kwargs)


def get_random_state():
    return _random_states.get(0) or _random_states.setdefault(0, RandomState())


def set_random_state(rs):
    _random_states[0] = rs


for _cls in (RandomState, Generator):
    for _name, _entry in _machine.SNAPSHOT[f"{__name__}.{_cls.__name__}"].items():
        if _name == "bit_generator":
            continue
        setattr(
            _cls, _name, _machine.with_signature(_name, _entry, lambda a, k, name=_name: _draw(name, a, k), __name__)
        )
for _name, _entry in _machine.SNAPSHOT[__name__].items():
    if hasattr(RandomState, _SAME.get(_name, _name)) or _name == "multinomial":
        globals()[_name] = _machine.with_signature(_name, _entry, functools.partial(_shared_draw, _name), __name__)
