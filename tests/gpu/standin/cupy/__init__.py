"""A strict stand-in for CuPy that computes with NumPy. Put its parent folder first on `sys.path` to use it.

It refuses what CuPy refuses, has only the names and signatures of `snapshot.json`, and takes the least convenient
choice where CuPy leaves one open. `cupy._machine.machine` counts transfers and has the settings.
"""

import os
import sys
import types

import numpy as _numpy

from cupy import _functions, _kernels, cuda, random  # noqa: F401
from cupy._array import flatiter, ndarray, ufunc  # noqa: F401
from cupy._kernels import ElementwiseKernel, RawKernel, fuse  # noqa: F401
from cupy._machine import SNAPSHOT as _SNAPSHOT
from diffmagic.core import positions as _positions

# Like the real one, this is an installed library and not the user's own code.
_positions._INSTALLED += (os.path.dirname(os.path.dirname(__file__)) + os.sep,)

__version__ = _SNAPSHOT["version"]
_functions.populate(sys.modules[__name__], _numpy)
linalg = _functions.submodule("cupy.linalg", _numpy.linalg)
fft = _functions.submodule("cupy.fft", _numpy.fft)
lib = types.ModuleType("cupy.lib")
lib.stride_tricks = _functions.submodule("cupy.lib.stride_tricks", _numpy.lib.stride_tricks)
sys.modules.update({module.__name__: module for module in (linalg, fft, lib, lib.stride_tricks)})
matmul = linalg.matmul = _kernels._GUFunc()
r_, c_ = _kernels.AxisConcatenator(_numpy.r_), _kernels.AxisConcatenator(_numpy.c_)


def is_available():
    return cuda.is_available()


def get_array_module(*args):
    return sys.modules[__name__] if [arg for arg in args if isinstance(arg, ndarray)] else _numpy


__import__("cupyx.scipy.special")
del os, types
