"""Running loops on the host. LLVM compiles the kernels, and a driver that goes through a table of them."""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from diffmagic.compiler.llvm import module_source
from diffmagic.compiler.loops import Template
from diffmagic.core import cores, device

_ASKED = os.environ.get("NUMBA_NUM_THREADS", "")
_THREADS = min(int(_ASKED), cores.CORES) if _ASKED.isdigit() else cores.CORES
_SHORT, _RETRY = 0.02, 8  # seconds; and calls, after which the slower way is tried again
_DRIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

# A table has a kernel's distance from `run` and then its arguments, for one loop after another. The arguments of
# `share` are a count, a length, and that many entries of that length. Its thread takes them from the front, and those
# in `help` from the back, so that each tends to find its part of an array in its own cache.
# The memory starts with words for the stage's number (0), the untaken entries (8), the last of them (16), their table
# (17) and how many are done (24).
_DRIVER = """
define void @run(i8* %memory, i64 %start, i64 %end) {
entry:
  %origin = ptrtoint void (i8*, i64, i64)* @run to i64
  br label %loop
loop:
  %at = phi i64 [%start, %entry], [%next, %loop]
  %pointer = inttoptr i64 %at to i64*
  %distance = load i64, i64* %pointer
  %address = add i64 %distance, %origin
  %kernel = inttoptr i64 %address to i64 (i8*, i64*)*
  %arguments = getelementptr i64, i64* %pointer, i64 1
  %count = call i64 %kernel(i8* %memory, i64* %arguments)
  %after = getelementptr i64, i64* %arguments, i64 %count
  %next = ptrtoint i64* %after to i64
  %more = icmp ult i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
define internal void @part(i8* %memory, i64* %arguments, i64 %which) {
  %words = bitcast i8* %memory to i64*
  %length.at = getelementptr i64, i64* %arguments, i64 1
  %length = load i64, i64* %length.at
  %before = mul i64 %length, %which
  %first = getelementptr i64, i64* %arguments, i64 2
  %entry = getelementptr i64, i64* %first, i64 %before
  %start = ptrtoint i64* %entry to i64
  call void @run(i8* %memory, i64 %start, i64 %start)
  %done = getelementptr i64, i64* %words, i64 24
  %was = atomicrmw add i64* %done, i64 1 release
  ret void
}
define i64 @share(i8* %memory, i64* %arguments) {
entry:
  %words = bitcast i8* %memory to i64*
  %untaken = getelementptr i64, i64* %words, i64 8
  %last = getelementptr i64, i64* %words, i64 16
  %table = getelementptr i64, i64* %words, i64 17
  %done = getelementptr i64, i64* %words, i64 24
  %count = load i64, i64* %arguments
  %address = ptrtoint i64* %arguments to i64
  store i64 %address, i64* %table
  store i64 %count, i64* %last
  store i64 0, i64* %done
  store atomic i64 %count, i64* %untaken release, align 8
  br label %take
take:
  %which = phi i64 [0, %entry], [%next, %work]
  %left = atomicrmw sub i64* %untaken, i64 1 acq_rel
  %got = icmp sgt i64 %left, 0
  br i1 %got, label %work, label %wait
work:
  call void @part(i8* %memory, i64* %arguments, i64 %which)
  %next = add i64 %which, 1
  br label %take
wait:
  %finished = load atomic i64, i64* %done acquire, align 8
  %all = icmp eq i64 %finished, %count
  br i1 %all, label %end, label %wait
end:
  %length.at = getelementptr i64, i64* %arguments, i64 1
  %length = load i64, i64* %length.at
  %entries = mul i64 %length, %count
  %taken = add i64 %entries, 2
  ret i64 %taken
}
define void @help(i8* %memory, i64 %stage, i64 %unused) {
entry:
  %words = bitcast i8* %memory to i64*
  %untaken = getelementptr i64, i64* %words, i64 8
  %last = getelementptr i64, i64* %words, i64 16
  %table = getelementptr i64, i64* %words, i64 17
  br label %wait
wait:
  %now = load atomic i64, i64* %words monotonic, align 8
  %going = icmp eq i64 %now, %stage
  br i1 %going, label %look, label %end
look:
  %seen = load atomic i64, i64* %untaken monotonic, align 8
  %some = icmp sgt i64 %seen, 0
  br i1 %some, label %take, label %wait
take:
  %left = atomicrmw sub i64* %untaken, i64 1 acq_rel
  %got = icmp sgt i64 %left, 0
  br i1 %got, label %work, label %wait
work:
  %after = atomicrmw sub i64* %last, i64 1 monotonic
  %which = sub i64 %after, 1
  %address = load i64, i64* %table
  %arguments = inttoptr i64 %address to i64*
  call void @part(i8* %memory, i64* %arguments, i64 %which)
  br label %wait
end:
  ret void
}
"""


@functools.lru_cache(8)
def _compiled(source: str) -> Any:
    with contextlib.suppress(RuntimeError):  # since llvmlite 0.45 it is needless, and says so by raising
        llvm.initialize()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell them on every system
        features = ""
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, 2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


class _Quicker:
    """Runs a short stage with other threads or alone, whichever has been quicker. Other work may hold their cores."""

    def __init__(self, helped: Callable[[], None], alone: Callable[[], None]) -> None:
        self._ways, self._times, self._calls = (helped, alone), [0.0, 0.0], 0

    def __call__(self) -> None:
        times, self._calls = self._times, self._calls + 1
        way = int(times[0] < _SHORT and (times[1] < times[0]) != (self._calls % _RETRY == 0))
        began = time.perf_counter()
        self._ways[way]()
        took = time.perf_counter() - began
        times[way] = (times[way] + took) / 2 if times[way] and self._calls % _RETRY else took


class Host:
    """`codes` has what stands for each template in a table, and for None, a shared loop."""

    def __init__(self, templates: Sequence[Template], memory: np.ndarray) -> None:
        self._engine = _compiled(_DRIVER + module_source(templates))
        self._memory, self._address, self._stage = memory, device.address(memory), memory[:8].view(np.int64)
        self._tables: list[np.ndarray] = []
        find = self._engine.get_function_address
        self._run, self._help = _DRIVE(find("run")), _DRIVE(find("help"))
        names = {None: "share"} | {template: f"k{i}" for i, template in enumerate(templates)}
        self.codes = {template: find(name) - find("run") for template, name in names.items()}

    def stage(self, table: np.ndarray, shared: bool) -> Callable[[], None]:
        """What runs a table, for as long as this object lives. With `shared`, other threads stand by."""
        self._tables.append(table)
        start = device.address(table)
        run = functools.partial(self._run, self._address, start, start + table.nbytes)
        return _Quicker(functools.partial(self._with_help, run), run) if shared and _THREADS > 1 else run

    def _with_help(self, run: Callable[[], None]) -> None:
        stage = int(self._stage[0])
        try:
            for _ in range(_THREADS - 1):
                cores.start(self._helping, stage)
            run()
        finally:
            self._stage[0] = stage + 1

    def _helping(self, stage: int) -> None:
        self._help(self._address, stage, 0)
