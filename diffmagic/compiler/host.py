"""Running loops on the host. Numba's LLVM compiles the kernels, and one cached Numba function calls them in turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from diffmagic.compiler.llvm import module_source
from diffmagic.compiler.loops import Loop, Template
from diffmagic.compiler.statements import Call
from diffmagic.core.cores import share

_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_SOLVE = 0  # in place of a kernel's address


def _jit(*signature: Any, **options: Any) -> Callable[[Any], Any]:
    njit: Any = numba.njit

    def compiled(function: Any) -> Any:
        try:
            return njit(*signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # there is no folder that Numba can write to
            return njit(*signature, **options)(function)

    return compiled


@intrinsic
def _invoke(context: Any, function: Any, memory: Any, arguments: Any) -> Any:
    """Call a kernel. All three are addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.int64(numba.int64, numba.int64, numba.int64), generate


@_jit(error_model="numpy")
def _solve(x: Any, a: int, b: int, n: int, m: int) -> None:
    """Gaussian elimination with row pivoting. The matrix at `a` is n by n, and the n by m at `b` is overwritten."""
    for k in range(n):
        pivot = k
        for i in range(k + 1, n):
            if abs(x[a + i * n + k]) > abs(x[a + pivot * n + k]):
                pivot = i
        for start, width in ((a, n), (b, m)):
            for j in range(width):
                upper, lower = start + k * width + j, start + pivot * width + j
                x[upper], x[lower] = x[lower], x[upper]
        for i in range(k + 1, n):
            factor = x[a + i * n + k] / x[a + k * n + k]
            for start, width in ((a, n), (b, m)):
                for j in range(width):
                    x[start + i * width + j] -= factor * x[start + k * width + j]
    for k in range(n - 1, -1, -1):
        for j in range(m):
            for i in range(k + 1, n):
                x[b + k * m + j] -= x[a + k * n + i] * x[b + i * m + j]
            x[b + k * m + j] /= x[a + k * n + k] or np.nan  # LAPACK raises at a zero, and so will the eager run


@_jit("void(uint8[::1], int64[::1])", nogil=True)
def _run(memory: Any, table: Any) -> None:
    """The table has the address of a kernel and then its arguments, for one loop after another."""
    at, base, start = 0, np.int64(memory.ctypes.data), np.int64(table.ctypes.data)
    numbers = memory.view(np.float64)
    while at < len(table):
        if table[at] == _SOLVE:
            _solve(numbers, table[at + 1], table[at + 2], table[at + 3], table[at + 4])
            at += 5
        else:
            at += 1 + _invoke(table[at], base, start + 8 * (at + 1))  # type: ignore[call-arg]


@functools.lru_cache(8)
def _compiled(source: str) -> Any:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell them on every system
        features = ""
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, 2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


class Host:
    def __init__(self, templates: Sequence[Template], memory: np.ndarray) -> None:
        self._memory, self._engine = memory, _compiled(module_source(templates))
        self._addresses = {template: self._engine.get_function_address(f"k{i}") for i, template in enumerate(templates)}

    def _table(self, items: Sequence[tuple[Any, Sequence[Template]]]) -> np.ndarray:
        table: list[int] = []
        for item, templates in items:
            if type(item) is Call:
                matrix, right = item.places
                table += (_SOLVE, matrix.block.address // 8, right.block.address // 8, *right.shape)
            else:
                table += (self._addresses[templates[0]], *next(templates[0].arguments))
        return np.array(table, np.int64)

    def in_order(self, items: Sequence[tuple[Any, Sequence[Template]]]) -> Callable[[], None]:
        """What runs loops and small solves. It works for as long as this object lives."""
        return functools.partial(_run, self._memory, self._table(items))

    def together(self, loops: Sequence[Loop], templates: Sequence[Template]) -> Callable[[], Any]:
        tables = [self._table([(loop, [template])]) for loop, template in zip(loops, templates, strict=True)]
        return functools.partial(share, functools.partial(_run, self._memory), tables, _THREADS)
