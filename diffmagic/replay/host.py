"""Running loops on the host. Numba's LLVM compiles the kernels, and one cached Numba function calls them in turn."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from diffmagic.replay.llvm import module_source
from diffmagic.replay.loops import Loop, Template


@intrinsic
def _invoke(context: Any, function: Any, memory: Any, arguments: Any) -> Any:
    """Call a kernel. All three are addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.int64(numba.int64, numba.int64, numba.int64), generate


@numba.njit("void(uint8[::1], int64[::1])", cache=True, nogil=True)
def _run(memory: Any, table: Any) -> None:
    """The table has the address of a kernel and then its arguments, for one loop after another."""
    at, base, start = 0, np.int64(memory.ctypes.data), np.int64(table.ctypes.data)
    while at < len(table):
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


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="diffmagic")


class Host:
    def __init__(self, templates: Sequence[Template], memory: np.ndarray) -> None:
        self._memory, self._engine = memory, _compiled(module_source(templates))
        self._addresses = {template: self._engine.get_function_address(f"k{i}") for i, template in enumerate(templates)}

    def _table(self, loops: Sequence[tuple[Loop, Template]]) -> np.ndarray:
        table = []
        for _, template in loops:
            table.append(self._addresses[template])
            table += next(template.arguments)
        return np.array(table, np.int64)

    def in_order(self, loops: Sequence[tuple[Loop, Template]]) -> Callable[[], None]:
        """What runs the loops. It works for as long as this object lives."""
        return functools.partial(_run, self._memory, self._table(loops))

    def together(self, loops: Sequence[tuple[Loop, Template]]) -> Callable[[], None]:
        tables, memory = [self._table([loop]) for loop in loops], self._memory
        helpers = min(len(tables), numba.config.NUMBA_NUM_THREADS) - 1

        def work(waiting: Any) -> None:
            for table in waiting:
                _run(memory, table)

        def run() -> None:
            waiting = iter(tables)
            futures = [_pool(os.getpid()).submit(work, waiting) for _ in range(helpers)]
            try:
                work(waiting)
            finally:
                for future in futures:
                    if not future.cancel():
                        future.result()

        return run
