"""Objects that users call: kernels, fused functions, `matmul` and `r_`.

An `ElementwiseKernel` runs if its operation is also Python. A `RawKernel` is compiled for the host by the C++ compiler,
and its threads run one after another, the last first.
"""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np

from cupy._array import hold, ndarray, operand, overridden, upload
from cupy._functions import forwarding

SOURCES = set()  # of the raw kernels that have run
_PRELUDE = """
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#define __global__
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
template <class T> void atomicAdd(T *target, T value) { *target += value; }
template <class... T> void call(void (*kernel)(T...), const long long *next) {
  struct InOrder { InOrder(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
  InOrder{kernel, (T)*next++...};
}
"""
_LAUNCHER = """
extern "C" void launch(unsigned blocks, unsigned threads, const long long *arguments) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) call(%s, arguments);
}
"""


@functools.cache
def _launcher(code, name):
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-x", "c++", "-shared", "-fPIC", "-nostdlib", "-o", f"{folder}/kernel.so", "-", "-lm"]
        subprocess.run(command, input=_PRELUDE + code + _LAUNCHER % name, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").launch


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
        words = [operand(arg).ctypes.data if type(arg) is ndarray else int(arg) for arg in args]
        SOURCES.add(self.code)
        _launcher(self.code, self.name)(*grid, *block, (ctypes.c_longlong * len(words))(*words))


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
