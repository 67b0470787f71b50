"""Objects that users call: kernels, fused functions, `matmul` and `r_`.

No CUDA is compiled. An `ElementwiseKernel` runs if its operation is also Python, and a `RawKernel` runs the function
of NumPy arrays that a test has put in `RAW` under its name.
"""

import functools

import numpy as np

from cupy._array import hold, ndarray, operand, overridden, upload
from cupy._functions import forwarding

RAW = {}


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name="kernel"):
        self._inputs, self._outputs = ([p.split()[-1] for p in each.split(",")] for each in (in_params, out_params))
        self.nin, self.nout = len(self._inputs), len(self._outputs)
        self.operation, self.name, self.__name__ = operation, name, name

    def __call__(self, *args, **kwargs):
        for result in overridden(self, args, kwargs):
            return result
        scope = dict(zip(self._inputs, map(operand, args), strict=False))
        exec(self.operation, dict(vars(np)), scope)
        results = [hold(np.array(scope[name])) for name in self._outputs]
        for i, target in enumerate(args[self.nin :]):
            target[...], results[i] = results[i], target
        return tuple(results) if self.nout > 1 else results[0]


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name, self.__name__ = code, name, name

    def __call__(self, grid, block, args):
        RAW[self.name](*map(operand, args))


class Fusion:
    def __init__(self, func, name=None):
        self.func, self.name = func, name or func.__name__
        functools.update_wrapper(self, func)

    def __call__(self, *args):
        for arg in args:
            operand(arg)
        return self.func(*args)


def fuse(func=None, kernel_name=None):
    return Fusion(func, kernel_name) if func else lambda func: Fusion(func, kernel_name)


class _GUFunc:
    def __init__(self):
        self.__name__ = "matmul"
        self._call = forwarding("matmul", "(a, b, out=_, *, dtype=_, axes=_)", np.matmul, "cupy")

    def __call__(self, *args, **kwargs):
        return self._call(*args, **kwargs)


class AxisConcatenator:
    def __init__(self, joiner):
        self._joiner = joiner

    def __getitem__(self, key):
        parts = key if type(key) is tuple else (key,)
        if any(type(part) in (slice, str) for part in parts):
            raise NotImplementedError
        return hold(self._joiner[tuple(p if np.isscalar(p) and type(p) is not ndarray else upload(p) for p in parts)])
