"""The array, its indexing, and the ufuncs behind its operators."""

import functools
import operator
import sys
import types

import numpy as np

from cupy._machine import SNAPSHOT, machine, with_signature

SCALARS = frozenset([bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")])
COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
COMPARISONS["ne"] = "not_equal"
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
_ARITHMETIC |= {"mod": "remainder", "floordiv": "floor_divide", "matmul": "matmul", "divmod": "divmod"}
_ARITHMETIC |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_ARITHMETIC |= {"lshift": "left_shift", "rshift": "right_shift"}
_TINY = np.finfo(np.float32).tiny


def unsupported(value):
    return TypeError(f"Unsupported type {type(value)}")


def _block(host):
    while getattr(host, "base", None) is not None:
        host = host.base
    return host


def hold(host, *sources):
    """A NumPy result as a device array, which is a view if it lies in the memory of one of `sources`."""
    host = np.asarray(host)
    if host.dtype.char not in "?bhilqBHILQefdFD":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    array, block = object.__new__(ndarray), _block(host)
    array._host, array.base = host, None
    for source in sources:
        if _block(source._host) is block:
            if source._host is host:
                return source
            array.base = source if source.base is None else source.base
            array._memory = source._memory
            break
    else:
        machine.allocate(host.nbytes)
        array._memory = Memory(block)
    if not host.flags.writeable:
        try:
            host.flags.writeable = True
        except ValueError:
            array._host = host.copy()
    return array


def upload(value, dtype=None, order="K"):
    """Anything that CuPy converts, as the entries of a device array."""
    if type(value) is ndarray:
        return value._host
    if type(value) in (list, tuple) and value and all(type(item) is ndarray for item in _leaves(value)):
        return np.array(_hosts(value), dtype, order=order)
    host = np.array(value, dtype, order=order)
    if host.ndim:  # a scalar is an argument of a kernel
        machine.transfer("upload")
    return host


def _leaves(value):
    return [leaf for item in value for leaf in _leaves(item)] if type(value) in (list, tuple) else [value]


def _hosts(value):
    return value._host if type(value) is ndarray else [_hosts(item) for item in value]


def download(array):
    machine.transfer("download")
    return array._host.copy("K")


def _index(array, key):
    """A key for the NumPy array, with index arrays wrapped around; and whether it has any."""
    parts, advanced = [], False
    for part in key if type(key) is tuple else (key,):
        if type(part) is slice:
            bounds = (part.start, part.stop, part.step)
            part = slice(*(int(bound) if type(bound) is ndarray else bound for bound in bounds))
        elif issubclass(type(part), ndarray | np.ndarray | list | tuple | bool | np.bool_):
            part, advanced = upload(part, None if np.size(part) or hasattr(part, "dtype") else np.intp), True
            if part.dtype.kind not in "biu":
                raise IndexError("arrays used as indices must be of integer or boolean type")
            if part.dtype.kind == "b":  # the result's size depends on it
                machine.transfer("download")
        elif part is not None and part is not ...:
            if type(part) not in SCALARS and not np.isscalar(part):
                raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are indices")
            part = operator.index(part)
        parts.append(part)
    if not any(part is ... for part in parts):
        parts.append(...)  # a single entry is then a view
    if advanced:
        masks = [type(part) is np.ndarray and part.dtype.kind == "b" for part in parts]
        spans = [p.ndim if mask else p is not None and p is not ... for p, mask in zip(parts, masks, strict=True)]
        axis = 0
        for i, part in enumerate(parts):
            if type(part) is np.ndarray and not masks[i] and axis < array.ndim and array.shape[axis]:
                parts[i] = np.asarray(part % array.shape[axis])
            axis += array.ndim - sum(spans) if part is ... else spans[i]
    return tuple(parts), advanced


def _scattered(array, key, value):
    """The flat places that a key selects, and the value for each."""
    places = np.arange(array.size).reshape(array.shape)[key]
    return places.ravel(), np.broadcast_to(upload(value, array.dtype), places.shape).ravel()


class flatiter:
    def __init__(self, array):
        self.base = array

    def _places(self, key):
        if not isinstance(key, int | slice):
            raise IndexError("unsupported iterator index")
        return key

    def __getitem__(self, key):
        return hold(np.array(self.base._host.flat[self._places(key)]))

    def __setitem__(self, key, value):
        self.base._host.flat[self._places(key)] = upload(value)

    def __len__(self):
        return self.base.size

    def __iter__(self):
        return (self[i] for i in range(len(self)))


class ndarray:
    __slots__ = ("__weakref__", "_host", "_memory", "base")
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __new__(cls, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            return hold(unset(np.empty(shape, dtype, order)))
        start = memptr._host[(*(slice(1),) * memptr._host.ndim, ...)]
        array = hold(np.lib.stride_tricks.as_strided(start, shape, strides))  # it has no base
        array._memory = memptr.mem
        return array

    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    strides = property(lambda self: self._host.strides)
    shape = property(lambda self: self._host.shape, lambda self, shape: setattr(self._host, "shape", shape))
    T = property(lambda self: self if self.ndim < 2 else hold(self._host.T, self))
    mT = property(lambda self: hold(self._host.mT, self))
    real = property(lambda self: hold(self._host.real, self), lambda self, value: self.real.__setitem__(..., value))
    imag = property(lambda self: hold(self._host.imag, self), lambda self, value: self.imag.__setitem__(..., value))
    flat = property(flatiter)
    device = property(lambda self: sys.modules["cupy"].cuda.Device(self._memory.device_id))
    data = property(lambda self: MemoryPointer(self._host, self._memory))

    @property
    def flags(self):
        flags = self._host.flags
        known = {"c_contiguous": flags.c_contiguous, "f_contiguous": flags.f_contiguous, "owndata": self.base is None}
        return types.SimpleNamespace(**known)

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, func, method, *inputs, **kwargs):
        name, outs = func.__name__, kwargs.get("out", ())
        if outs:
            (kwargs["out"],) = outs
        ours = getattr(sys.modules["cupy"], name, None) or getattr(sys.modules["cupyx.scipy.special"], name, None)
        known = all(type(x) is ndarray or type(x) in SCALARS or isinstance(x, np.ndarray) for x in inputs + outs)
        if not known or not hasattr(ours, method):
            return NotImplemented
        if name in COMPARISONS.values():
            inputs = [x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in inputs]
        return getattr(ours, method)(*inputs, **kwargs)

    def __array_function__(self, func, kinds, args, kwargs):
        try:
            ours = functools.reduce(getattr, [*func.__module__.split(".")[1:], func.__name__], sys.modules["cupy"])
        except AttributeError:
            return NotImplemented
        if ours is func or not all(issubclass(kind, ndarray | np.ndarray) for kind in kinds):
            return NotImplemented
        return ours(*args, **kwargs)

    def __getitem__(self, key):
        key, advanced = _index(self, key)
        return hold(np.array(self._host[key], order="C")) if advanced else hold(self._host[key], self)

    def __setitem__(self, key, value):
        key, advanced = _index(self, key)
        if advanced:
            places, values = _scattered(self, key, value)
            order = slice(None, None, 1 if machine.last_wins else -1)
            self._host.flat[places[order]] = values[order]
            return
        host = here(value) if type(value) is ndarray else np.asarray(value, self.dtype)
        here(self)
        if type(value) is not ndarray and host.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            self._host[key] = host

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(download(self))

    def __int__(self):
        return int(download(self))

    def __float__(self):
        return float(download(self))

    def __complex__(self):
        return complex(download(self))

    def __repr__(self):
        return repr(download(self))

    def __str__(self):
        return str(download(self))

    def __format__(self, spec):
        return format(download(self), spec)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return sys.modules["cupy"].array, (self.get(),)


class Memory:
    def __init__(self, host):
        self._host, self.device_id = host, machine.current

    ptr = property(lambda self: self._host.__array_interface__["data"][0])


class MemoryPointer:
    def __init__(self, host, mem):
        self._host, self.mem = host, mem

    ptr = Memory.ptr


def unset(host):
    """Memory that nothing has written to, filled so that reading it shows."""
    host[...] = np.nan if host.dtype.kind in "fc" else 113
    return host


def _operator(name, swapped):
    def operate(self, other):
        if type(other) is ndarray:
            return getattr(sys.modules["cupy"], name)(*((other, self) if swapped else (self, other)))
        if other is None and name in ("equal", "not_equal"):
            return hold(np.full(self.shape, name != "equal"))
        hook = getattr(other, "__array_ufunc__", NotImplemented)
        if not swapped and (hook is None or (hook is NotImplemented and getattr(other, "__array_priority__", 0) > 100)):
            return NotImplemented
        return getattr(np, name)(*((other, self) if swapped else (self, other)))

    return operate


def _calling(name, in_place=False):
    return lambda self, *other: getattr(sys.modules["cupy"], name)(self, *other, *[self] * in_place)


for _short, _name in _ARITHMETIC.items():
    setattr(ndarray, f"__{_short}__", _operator(_name, False))
    setattr(ndarray, f"__r{_short}__", _operator(_name, True))
    if _short not in ("divmod", "matmul"):
        setattr(ndarray, f"__i{_short}__", _calling(_name, True))
ndarray.__imatmul__ = lambda self, other: sys.modules["cupy"].matmul(self, other, out=self)
for _short, _name in COMPARISONS.items():
    setattr(ndarray, f"__{_short}__", _operator(_name, False))
for _short, _name in {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}.items():
    setattr(ndarray, f"__{_short}__", _calling(_name))


def here(array):
    """An array's entries, for a kernel on the current device."""
    if array._memory.device_id != machine.current:
        raise ValueError(
            f"The device where the array resides ({array._memory.device_id}) is different from the current one"
        )
    return array._host


def operand(value):
    if type(value) is ndarray:
        return here(value)
    if type(value) not in SCALARS:
        raise unsupported(value)
    return value


def overridden(kernel, args, kwargs):
    """The result of the first argument that takes a kernel's call over, in a list; or an empty list."""
    for arg in args:
        if type(arg) is not ndarray and hasattr(arg, "__cupy_override_elementwise_kernel__"):
            return [arg.__cupy_override_elementwise_kernel__(kernel, *args, **kwargs)]
    return []


@functools.cache
def _has_loop(loops, kinds):
    def fits(kind, code):
        return np.result_type(kind(0), code) == code if kind in (int, float, complex) else np.can_cast(kind, code)

    return any(all(map(fits, kinds, loop)) for loop in loops)


def _flushed(host):
    host = np.asarray(host, order="C")
    if host.dtype == np.float32:
        host[abs(host) < _TINY] *= 0
    return host


class ufunc:
    def __init__(self, name, loops, function):
        self.name = self.__name__ = name
        self.types, self._function = tuple(loops), function
        self.nin, self.nout = map(len, loops[0].split("->"))
        self.nargs = self.nin + self.nout

    def __repr__(self):
        return f"<ufunc '{self.name}'>"

    def __call__(self, *args, **kwargs):
        for result in overridden(self, args, kwargs):
            return result
        out, casting = kwargs.pop("out", None), kwargs.pop("casting", None) or "same_kind"
        if set(kwargs) - {"dtype"}:
            raise TypeError(f"Wrong arguments {sorted(kwargs)}")
        if len(args) not in (self.nin, self.nargs):
            raise TypeError(f"Wrong number of arguments for {self.name!r}")
        inputs = [operand(arg) for arg in args[: self.nin]]
        outs = args[self.nin :] or (out if type(out) is tuple else (out,) * self.nout)
        if not _has_loop(self.types, tuple(x.dtype.type if hasattr(x, "dtype") else type(x) for x in inputs)):
            raise TypeError(f"Wrong type of arguments for {self.name}")
        with np.errstate(all="ignore"):
            results = self._function(*inputs, **kwargs)
            results = [_flushed(result) for result in (results if self.nout > 1 else [results])]
            for i, target in enumerate(outs):
                if target is not None:
                    np.copyto(operand(target), results[i], casting)
                results[i] = hold(results[i].copy()) if target is None else target
        return tuple(results) if self.nout > 1 else results[0]

    def _check(self, method, *allowed):
        if self.name.removeprefix("cupy_") not in allowed:
            raise NotImplementedError(f"`{self.name}.{method}` is not supported yet")

    def _outer(self, A, B, **kwargs):
        A, B = (x if type(x) is ndarray else hold(upload(x)) for x in (A, B))
        return self(A.reshape(A.shape + (1,) * B.ndim), B, **kwargs)

    def _reduce(self, array, axis=0, **kwargs):
        self._check("reduce", "add", "multiply")
        return (array.sum if self.name == "cupy_add" else array.prod)(axis, **kwargs)

    def _accumulate(self, array, axis=0, **kwargs):
        self._check("accumulate", "add", "multiply")
        return (array.cumsum if self.name == "cupy_add" else array.cumprod)(axis, **kwargs)

    def _reduceat(self, array, indices, **kwargs):
        self._check("reduceat", "add")
        return hold(np.add.reduceat(operand(array), upload(indices), **kwargs))

    def _at(self, a, indices, b=None):
        self._check("at", "add", "subtract", "maximum", "minimum")
        key, advanced = _index(a, indices)
        if not advanced:
            self(a[key], b, a[key])
            return
        if a.dtype.char not in ("iI" if self.name == "cupy_subtract" else "ilILqQefd"):
            raise TypeError(f"{self.name}.at doesn't support {a.dtype}")
        places, values = _scattered(a, key, b)
        order = np.random.default_rng(places.size).permutation(places.size)
        with np.errstate(all="ignore"):
            self._function.at(a._host, np.unravel_index(places[order], a.shape), values[order])


for _name, _signature in SNAPSHOT["cupy.ufunc"].items():
    if _signature[0] == "(":
        _body = getattr(ufunc, f"_{_name}")
        setattr(ufunc, _name, with_signature(_name, _signature, lambda a, k, f=_body: f(*a, **k), __name__))
