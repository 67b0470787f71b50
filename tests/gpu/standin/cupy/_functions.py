"""CuPy's functions and array methods: NumPy's, behind CuPy's signatures and its demands on arguments."""

import functools
import types
import warnings

import numpy as np

from cupy._array import SCALARS, download, here, hold, ndarray, operand, ufunc, unset, unsupported, upload
from cupy._machine import SNAPSHOT, machine, with_signature


def _names(text):
    return frozenset(text.split())


# Functions whose first argument is a size or a type. In the others it must be a device array, or a list of them.
_MAKERS = _names("""
    arange bartlett blackman diag_indices empty eye fftfreq full hamming hanning identity indices kaiser ones rfftfreq
    tri tril_indices triu_indices zeros
""")
_JOINERS = _names("column_stack concat concatenate histogramdd lexsort ravel_multi_index select stack")
# Further arguments that must be device arrays; scalars pass for those in the second set.
_ARRAYS = _names("a arr arr2 ar2 b choices condition dst fp indices out sorter weights xp y")
_ARRAYS_OR_SCALARS = _names("a_max a_min choicelist mask max min src v val values vals x where")
_SIZES = _names("axis axis1 axis2 k n N M newshape num offset reps shape")
# Functions that upload what they are given.
_UPLOADING = _names("""
    allclose append array_equal array_equiv array_split asarray_chkfinite atleast_1d atleast_2d atleast_3d average
    broadcast_arrays compress cross delete diag diagflat diff digitize dsplit dstack einsum fromfunction fromiter full
    gradient hsplit hstack imag isclose ix_ linspace logspace multigammaln nan_to_num pad place polygamma put real
    require split tril triu vsplit vstack
""")
_SHAPE_ONLY = _names("can_cast common_type iscomplexobj isfortran isrealobj isscalar ndim result_type shape size")
_DOWNLOADING = _names("""
    argwhere asarray_chkfinite bincount compress delete extract flatnonzero histogram histogram2d histogramdd
    intersect1d logsumexp lstsq nanmax nanmin nonzero place ravel_multi_index real_if_close setdiff1d setxor1d
    shares_memory trim_zeros union1d unique unique_all unique_counts unique_inverse unique_values unravel_index
""")
_VIEWING = _names("may_share_memory moveaxis ravel reshape squeeze swapaxes transpose")  # they launch no kernel
_PYTHON_RESULTS = _names("may_share_memory shares_memory")
_LIBRARY_CALLS = _names("corrcoef cov dot einsum inner matmul polyfit tensordot vdot")
# Functions that only call the method of that name, whatever their first argument is.
_DELEGATING = _names("max mean min prod ravel reshape std sum transpose var")
_NOT_NUMPYS = ("blocking", "subok", "stream")

_where = ufunc("cupy_where", ["???->?", "?ll->l", "?ff->f", "?dd->d", "?FF->F", "?DD->D"], np.where)


class _Call:
    """Converts the arguments of one call for NumPy, and its result back."""

    def __init__(self, name):
        self.name, self.arrays = name, []

    def argument(self, key, value, first=False):
        kind, name = type(value), self.name
        if kind is ndarray:
            if key in _SIZES and name != "polygamma":
                raise TypeError("'ndarray' object cannot be interpreted as an integer")
            if name in ("arange", "linspace", "fill") and not (first and name == "fill"):
                machine.transfer("download")
            self.arrays.append(value)
            return value._host if name in _VIEWING else here(value)
        if name == "piecewise" and callable(value):
            raise NotImplementedError("Callable functions are not supported currently")
        if (name, key, kind) == ("histogram2d", "bins", list) and len(value) > 2:
            raise ValueError("array-like bins not supported in CuPy")
        if value is None or kind is str:
            return value
        if (
            kind in (list, tuple)
            and not name.endswith("stack")
            and {float, ndarray} <= {float if type(item) in SCALARS else type(item) for item in value}
        ):
            return np.asarray(value)  # refused: CuPy converts such a list on the host
        strict = (first and name not in _MAKERS) or key in _ARRAYS
        data = strict or key in _ARRAYS_OR_SCALARS
        if name in _UPLOADING or (name, key) == ("take", "indices"):
            if kind in (list, tuple) and (name.endswith("stack") or not data):
                return kind(self.argument(key, item, first) for item in value)
            return upload(value) if data and kind not in SCALARS and not callable(value) else value
        if kind in (list, tuple) and (not data or name in _JOINERS):
            return kind(self.argument(key, item, first) for item in value)
        if data and (strict or kind not in SCALARS):
            raise unsupported(value)
        return value

    def result(self, value):
        if isinstance(value, tuple | list):
            parts = [self.result(part) for part in value]
            return parts if type(value) is list else tuple(parts)
        if (
            value is None
            or self.name in _PYTHON_RESULTS
            or not isinstance(value, np.ndarray | np.generic | float | int)
        ):
            return value
        viewing = any(np.may_share_memory(value, array._host) for array in self.arrays) or not np.size(value)
        return hold(value if viewing or np.isscalar(value) or value.base is None else value.copy("K"), *self.arrays)


def _failed(host, args, kwargs, error):
    """What a factorisation gives when it fails: results of the right shapes, with no meaning."""
    matrix = args[0]
    if machine.linalg == "raise" or matrix.ndim < 2 or "square" in str(error):
        raise error
    result = host(np.zeros_like(matrix) + np.eye(*matrix.shape[-2:], dtype=matrix.dtype), *args[1:], **kwargs)
    for part in result if isinstance(result, tuple) else [result]:
        part[...] = 0.37 if machine.garbage else np.nan
    return result


def forwarding(name, signature, host, module):
    """The function that checks its arguments as CuPy does and leaves the computing to `host`."""
    words = [word for word in signature[1:-1].split(", ") if "=" not in word and word not in ("/", "*")]
    keys = [word.lstrip("*") for word in words if word[:2] != "**"] or [""]
    spread = words[:1] != [] and words[0][0] == "*"

    def body(args, kwargs):
        if name in _DELEGATING and module == "cupy" and type(args[0]) is not ndarray:
            return getattr(args[0], name)(*args[1:], **kwargs)
        call = _Call(name)
        args = [call.argument(keys[min(i, len(keys) - 1)], arg, i == 0 or spread) for i, arg in enumerate(args)]
        kwargs = {key: call.argument(key, value) for key, value in kwargs.items() if key not in _NOT_NUMPYS}
        if name in _DOWNLOADING or (module == "cupy.linalg" and machine.linalg == "raise"):
            machine.transfer("download")
        spectral = name == "norm" and np.ndim(args[0]) > 1 and kwargs.get("ord") in ("nuc", 2, -2)
        if name in _LIBRARY_CALLS or spectral or (module == "cupy.linalg" and name != "norm"):
            machine.library_call()
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            try:
                return call.result(host(*args, **kwargs))
            except np.linalg.LinAlgError as error:
                return call.result(_failed(host, args, kwargs, error))

    return with_signature(name, signature, body, module)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, blocking=False):
    if type(obj) is ndarray:
        return hold(np.array(obj._host, dtype, copy=copy or None, order=order or "K", ndmin=ndmin), obj)
    return hold(np.array(upload(obj, dtype), order=order or "K", ndmin=ndmin))


def asarray(a, dtype=None, order=None, copy=None, blocking=False):
    return array(a, dtype, copy, order)


def asnumpy(a, order="C", out=None, **_):
    host = np.asarray(download(a) if type(a) is ndarray else a, order=order)
    if out is not None:
        out[...] = host
    return host if out is None else out


def _contiguous(order):
    return lambda a, dtype=None: hold(np.array(operand(a), dtype, copy=None, order=order, ndmin=1), a)


def where(condition, x=None, y=None):
    if (x is None) != (y is None):
        raise ValueError("Must provide both 'x' and 'y' or neither.")
    return condition.nonzero() if x is None else _where(condition.astype("?", copy=False), x, y)


def _like(name):
    def like(a, *args, subok=None, **kwargs):
        if subok is not None:
            raise TypeError("subok is not supported yet")
        made = getattr(np, name)(
            a._host if type(a) is ndarray else np.empty(a.shape, a.dtype), *map(upload, args), **kwargs
        )
        return hold(unset(made) if name == "empty_like" else made)

    return like


def _shape_only(name):
    return lambda *args, **kwargs: getattr(np, name)(*(a._host if type(a) is ndarray else a for a in args), **kwargs)


def as_strided(x, shape=None, strides=None):
    return ndarray(x.shape if shape is None else shape, x.dtype, x.data, x.strides if strides is None else strides)


def sliding_window_view(x, window_shape, axis=None, **_):
    machine.transfer("upload")
    machine.transfer("download")
    windows = np.lib.stride_tricks.sliding_window_view(operand(x), window_shape, axis)
    return as_strided(x, windows.shape, windows.strides)


def _on_slices(function):
    return lambda *args, **kwargs: operand(function(*(hold(a) if type(a) is np.ndarray else a for a in args), **kwargs))


def _repeat(a, repeats, axis=None):
    if np.ndim(repeats):
        machine.transfer("download")
    return np.repeat(a, repeats, axis)


def _without_dtype(function):
    return lambda a, dtype=None, **kwargs: function(a, **kwargs)


def _stable(function):
    def sort(a, axis=-1, kind=None):
        if kind not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        return function(a, axis, kind="stable")

    return sort


def _cov(a, y=None, rowvar=True, bias=False, ddof=None, fweights=None, aweights=None, **options):
    """With weights, CuPy still centres the data on their plain mean."""
    found = np.cov(a, y, rowvar, bias, ddof, fweights, aweights, **options)
    if (fweights is None and aweights is None) or y is not None or not rowvar:
        return found
    weights = np.prod([each for each in (fweights, aweights) if each is not None], axis=0)
    shift = np.average(a, -1, weights) - np.mean(a, -1)
    return found + np.multiply.outer(shift, shift.conj())


# Written for device arrays.
OWN = {function.__name__: function for function in (array, asarray, asnumpy, where, as_strided, sliding_window_view)}
OWN |= {"asanyarray": asarray, "ascontiguousarray": _contiguous("C"), "asfortranarray": _contiguous("F")}
OWN |= {name: _like(name) for name in ("empty_like", "zeros_like", "ones_like", "full_like")}
OWN |= {name: _shape_only(name) for name in _SHAPE_ONLY}
OWN["apply_along_axis"] = lambda f, axis, arr, *args, **kwargs: hold(
    np.apply_along_axis(_on_slices(f), axis, operand(arr), *args, **kwargs)
)
# Written for NumPy's arrays, where NumPy's function of the name differs or is gone.
ADAPTED = {name: _without_dtype(getattr(np, name)) for name in ("argmax", "argmin", "nanargmax", "nanargmin")}
ADAPTED |= {
    "arange": lambda start, stop=None, step=1, dtype=None: np.arange(start, stop, step, dtype=dtype),
    "argsort": _stable(np.argsort),
    "cov": _cov,
    "diag": lambda v, k=0: np.diag(v, k).copy(),
    "empty": lambda *args, **kwargs: unset(np.empty(*args, **kwargs)),
    "put": functools.partial(np.put, mode="wrap"),
    "repeat": _repeat,
    "reshape": lambda a, shape, order="C", copy=None: a.reshape(shape, order=order),
    "sort": _stable(np.sort),
    "take": functools.partial(np.take, mode="wrap"),
    "trapz": np.trapezoid,
}


def populate(module, source, own=OWN, adapted=ADAPTED):
    """Give `module` those of its names in the snapshot that `source`, the host's module, can serve."""
    title, kernels = module.__name__, {}
    for name, entry in SNAPSHOT[title].items():
        host = adapted.get(name) or vars(source).get(name)
        if name in own and entry[0] == "(":
            made = with_signature(name, entry, lambda args, kwargs, f=own[name]: f(*args, **kwargs), title)
        elif host is None or entry == "object":
            continue
        elif entry == "numpy":
            made = host
        elif entry.startswith("ufunc"):
            _, kernel, *loops = entry.split()
            made = kernels.setdefault(kernel, ufunc(kernel, loops, host))
        else:
            made = forwarding(name, entry, host, title)
        setattr(module, name, made)
    return module


def submodule(title, source):
    return populate(types.ModuleType(title), source)


def _set(self, arr, stream=None):
    self._host[...] = upload(arr)


def _astype(self, dtype, order="K", casting=None, subok=None, copy=True):
    if casting is not None or subok is not None:
        raise TypeError("casting and subok are not supported yet")
    with np.errstate(all="ignore"):
        return hold(self._host.astype(dtype, order, copy=copy), self)


def _conj(self):
    return hold(np.array(self._host.conj(), order="C")) if self.dtype.kind == "c" else self


_METHODS = {
    "astype": _astype,
    "conj": _conj,
    "conjugate": _conj,
    "get": asnumpy,
    "item": lambda self: download(self).item(),
    "reshape": lambda self, *shape, order="C", copy=None: hold(self._host.reshape(*shape, order=order)[...], self),
    "scatter_add": lambda self, slices, value: ufunc("cupy_add", ["DD->D"], np.add).at(self, slices, value),
    "set": _set,
    "tobytes": lambda self, order="C": download(self).tobytes(order),
    "tolist": lambda self: download(self).tolist(),
    "transpose": lambda self, *axes: hold(self._host.transpose(*axes), self),
    "view": lambda self, dtype=None, type=None: hold(self._host.view(dtype or self.dtype), self),
}
for _name, _entry in SNAPSHOT["cupy.ndarray"].items():
    if _name in _METHODS:
        _method = with_signature(_name, _entry, lambda args, kwargs, f=_METHODS[_name]: f(*args, **kwargs), "cupy")
        setattr(ndarray, _name, _method)
    elif _entry[0] == "(" and hasattr(np.ndarray, _name):
        _host = ADAPTED[_name] if _name in ADAPTED and _name != "sort" else getattr(np.ndarray, _name)
        setattr(ndarray, _name, forwarding(_name, _entry, _host, "cupy"))
