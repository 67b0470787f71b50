"""Stepping between the real CuPy and the CUDA runtime: to count its transfers, or to do without a GPU.

CuPy's compiled modules look the runtime's functions up in Cython's table of capsules when they are imported, so this
must come before `import cupy`.
"""

import collections
import ctypes
import importlib
import os
import sys
import types

from diffmagic.core.tape import using

COUNTS = collections.Counter()
LIBRARIES = collections.Counter()  # the mock's calls into CUDA's libraries, which a machine with only a driver lacks
_DIRECTIONS = {1: "upload", 2: "download"}
_TRANSFORMS = {0x2A: "R2C", 0x2C: "C2R", 0x29: "C2C", 0x6A: "D2Z", 0x6C: "Z2D", 0x69: "Z2Z"}
_blocks = {}


def _bindings(name):
    return importlib.import_module(f"cupy_backends.cuda.{name}")


def _c_type(declaration):
    if declaration.strip() == "PyObject *":
        return ctypes.py_object
    return ctypes.c_int if declaration.strip() in ("int", "unsigned int") else ctypes.c_ssize_t


def _replace(module, name, function):
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    result, _, arguments = signature.decode().removesuffix(")").partition("(")
    arguments = [_c_type(word) for word in arguments.split(",") if word != "void"]
    callback = ctypes.PYFUNCTYPE(_c_type(result), *arguments)(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy frees memory until the very end
    ctypes.pythonapi.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))
    setattr(module, name, function)


def _counting(copy):
    def counted(target, source, size, kind, *stream):
        if kind in _DIRECTIONS:
            COUNTS[_DIRECTIONS[kind]] += 1
        return copy(target, source, size, kind, *stream)

    return counted


def count_transfers():
    runtime = _bindings("api.runtime")
    for name in ("memcpy", "memcpyAsync"):
        _replace(runtime, name, _counting(getattr(runtime, name)))


def _giving(value):
    return lambda *_: value


def _allocate(size, *_):
    block = ctypes.create_string_buffer(size)
    _blocks[ctypes.addressof(block)] = block
    return ctypes.addressof(block)


def _copy(target, source, size, *_):
    ctypes.memmove(target, source, size)


def _fill(target, byte, size, *_):
    ctypes.memset(target, byte, size)


class _Idle(types.ModuleType):
    """A CUDA library whose functions do nothing but count their calls."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith("Error"):
            return RuntimeError
        if name.startswith("CU"):
            return 0

        def function(*arguments):
            LIBRARIES[self.__name__] += 1
            if name.endswith("getrsBatched"):  # it reports to the host
                ctypes.c_int.from_address(arguments[-2]).value = 0
            return 13000 if "ersion" in name else 1

        return function


class _Plan:
    """A plan of cuFFT's that makes the output and leaves it as it is."""

    gpus = work_area = None

    def __init__(self, *key, devices=None):
        self.nx, self.fft_type, self.batch = key[:3]
        self.shape, self.order, self.last_axis, self.last_size = key[0], None, None, None
        if len(key) > 3:
            self.fft_type, self.order, self.last_axis, self.last_size = key[7], *key[9:12]

    def get_output_array(self, a, order="C"):
        shape, kind = list(a.shape), _TRANSFORMS[self.fft_type]
        if kind in ("R2C", "D2Z", "C2R", "Z2D"):
            real = kind in ("R2C", "D2Z")
            size = self.last_size or (self.nx // 2 + 1 if real else self.nx)
            shape[-1 if self.last_axis is None else self.last_axis] = size
        with using(None):  # a run takes this file for the user's, and would trace the array
            return sys.modules["cupy"].zeros(shape, {"C": "F", "Z": "D", "R": "f", "D": "d"}[kind[-1]], order)

    def fft(self, *_):
        LIBRARIES["cufft"] += 1

    check_output_array = fft


def _cufft():
    module = types.ModuleType("cupy.cuda.cufft")
    vars(module).update({f"CUFFT_{kind}": code for code, kind in _TRANSFORMS.items()})
    vars(module).update(CUFFT_FORWARD=-1, CUFFT_INVERSE=1, Plan1d=_Plan, PlanNd=_Plan, get_current_plan=_giving(None))
    return module


def _solvers(cupy):
    """`cupyx.cusolver` is linked to cuSOLVER. These are its functions that `cupy.linalg` calls."""

    def made(a, *parts):
        LIBRARIES["cusolver"] += 1
        return tuple(cupy.zeros(a.shape[:-2] + part, a.dtype if part[1:] else a.real.dtype) for part in parts)

    def syevj(a, _, vectors):
        found = made(a, a.shape[-1:], a.shape[-2:])
        return found if vectors else found[0]

    def svd(a, *options):
        full, vectors = options[-3:-1]
        (m, n), k = a.shape[-2:], min(a.shape[-2:])
        found = made(a, (m, m if full else k), (k,), (n, n if full else k))
        return found if vectors else found[1]

    module = types.ModuleType("cupyx.cusolver")
    vars(module).update(check_availability=_giving(True), syevj=syevj, _gesvdj_batched=svd, _gesvd_batched=svd)
    return module


def mock():
    """Device memory is host memory and kernels do nothing: types, shapes and errors are real, and values are not."""
    os.environ.update(CUPY_ACCELERATORS="", CUPY_CACHE_IN_MEMORY="1")
    runtime, driver = _bindings("api.runtime"), _bindings("api.driver")
    attributes = {1: 1024, 10: 32, 75: 9, 76: 0}  # threads in a block and in a warp; compute capability 9.0
    answers = dict.fromkeys(["getDevice", "streamIsCapturing", "eventQuery", "pointerGetMemoryType"], 0)
    answers |= dict.fromkeys(["getDeviceCount", "eventCreate", "eventCreateWithFlags"], 1)
    answers |= dict.fromkeys(["runtimeGetVersion", "driverGetVersion"], 13000)
    answers |= dict.fromkeys(["setDevice", "freeHost", "_ensure_context", "eventRecord", "eventDestroy"])
    answers |= dict.fromkeys(["deviceSynchronize", "streamSynchronize", "eventSynchronize"])
    answers["getDeviceProperties"] = {"name": b"mock", "warpSize": 32}
    functions = {name: _giving(answer) for name, answer in answers.items()}
    functions |= {"malloc": _allocate, "hostAlloc": _allocate, "memcpy": _copy, "memcpyAsync": _copy}
    functions |= {"memset": _fill, "memsetAsync": _fill, "deviceGetAttribute": lambda key, *_: attributes.get(key, 1)}
    functions["free"] = lambda address, *_, blocks=_blocks: blocks.pop(address) and None
    for name, function in functions.items():
        if name in runtime.__pyx_capi__:
            _replace(runtime, name, function)
    answers = {"moduleUnload": None, "launchKernel": None, "funcGetAttribute": 1024, "ctxGetCurrent": 1}
    answers |= {"moduleLoadData": 1, "moduleGetFunction": 1, "occupancyMaxActiveBlocksPerMultiprocessor": 1}
    for name, answer in answers.items():
        _replace(driver, name, _giving(answer))
    count_transfers()
    for name in ("cublas", "cusolver", "cusparse", "curand"):
        idle = sys.modules[f"cupy_backends.cuda.libs.{name}"] = _Idle(name)
        setattr(_bindings("libs"), name, idle)
    cupy = importlib.import_module("cupy")

    def uncompiled(*_, **__):
        module = cupy.cuda.function.Module()
        module.load(b"nothing")
        return module

    cupy.cuda.cufft = sys.modules["cupy.cuda.cufft"] = _cufft()
    importlib.import_module("cupyx").cusolver = sys.modules["cupyx.cusolver"] = _solvers(cupy)
    cupy.fft.config.get_plan_cache().set_size(0)
    cupy.cuda.set_allocator(None)  # without the pool, every new array holds zeros
    cupy.cuda.compiler._compile_module_with_cache = uncompiled
    for name in ("sort", "argsort", "lexsort"):
        setattr(cupy.cuda.thrust, name, _giving(None))
