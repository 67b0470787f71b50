"""Running loops on a GPU, as CUDA kernels that CuPy compiles.

A warp takes a stretch of adjacent entries at a time. A thread keeps a sum in a register for as long as its target
stays the same, and then adds it to memory atomically, so totals and sums along rows cost few atomic additions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.loops import Template
from diffmagic.compiler.operations import FORMULAS
from diffmagic.core import device

_WARP, _BLOCK, _MOST_BLOCKS = 32, 256, 1024  # threads, threads, and blocks
_MOST_TURNS = 64  # entries that a thread takes from one stretch
_TYPES = {"d": "double", "f": "float", "?": "bool", "i": "int", "q": "long long"}
_TYPES["l"] = _TYPES["q" if np.dtype("l").itemsize == 8 else "i"]


class _Expressions:
    """A `Language` of C's expressions."""

    def binary(self, sign: str, a: Any, b: Any) -> str:
        return f"({a} {sign} {b})"

    compare = binary

    def choose(self, condition: Any, a: Any, b: Any) -> str:
        return f"({condition} ? {a} : {b})"

    def call(self, name: str, *args: Any) -> str:
        return f"{name}({', '.join(args)})"

    def single(self, a: Any) -> str:
        return f"(double)(float){a}"


def kernel_source(template: Template) -> str:
    """The kernel `loop`. It takes the memory, a thread's entries in each stretch, and the template's arguments."""
    kernel = template.kernel
    types = [_TYPES[kind] for kind, _ in kernel.operands]

    def number(constant: int, argument: int | None) -> str:
        return f"{constant}LL" if argument is None else f"(a{argument} + {constant}LL)"

    def at(operand: int, offsets: int | None = None) -> str:
        start, *strides = template.operand(operand)
        terms = [number(*start), *(f"i{axis} * {number(*stride)}" for axis, stride in enumerate(strides))]
        terms += [] if offsets is None else [f"*{at(offsets)}"]
        return f"({types[operand]} *)(memory + {' + '.join(terms)})"

    shape = [number(*n) for n in template.numbers[: kernel.rank]]
    before, body, after = [], [], []
    for axis, n in enumerate(shape):
        body.append(f"const long long i{axis} = i / ({' * '.join(shape[axis + 1 :]) or 1}){f' % {n}' * bool(axis)};")
    for i, (op, first, *rest) in enumerate(kernel.steps):
        if op in FORMULAS:
            body.append(f"const double v{i} = {FORMULAS[op](_Expressions(), *(f'v{j}' for j in (first, *rest)))};")
        elif op in ("load", "take"):
            body.append(f"const double v{i} = *{at(first, *rest)};")
        elif op in ("store", "put"):
            body.append(f"*{at(first, *rest[:-1])} = v{rest[-1]};")
        elif op == "scatter":
            body.append(f"atomicAdd({at(first, rest[0])}, ({types[first]})v{rest[1]});")
        else:
            flush = f"if (target{i}) atomicAdd(target{i}, sum{i});"
            before.append(f"double *target{i} = 0, sum{i} = 0;")
            body.append(f"if ({at(first)} != target{i}) {{ {flush} target{i} = {at(first)}; sum{i} = 0; }}")
            body.append(f"sum{i} += v{rest[0]};")
            after.append(flush)
    arguments = "".join(f", long long a{i}" for i in range(template.count))
    return "\n".join(
        [
            f'extern "C" __global__ void loop(char *memory, long long turns{arguments}) {{',
            f"const long long size = {' * '.join(shape) or 1}, thread = blockIdx.x * blockDim.x + threadIdx.x;",
            *before,
            f"for (long long start = thread / {_WARP} * {_WARP} * turns; start < size;",
            "     start += turns * gridDim.x * blockDim.x)",
            f"for (long long i = start + thread % {_WARP}; i < start + {_WARP} * turns && i < size; i += {_WARP}) {{",
            *body,
            "}",
            *after,
            "}",
        ]
    )


class Gpu:
    """`codes` has what stands for each template in a table."""

    def __init__(self, templates: Sequence[Template], memory: Any) -> None:
        cupy, self._memory = device.module_of(memory), memory
        self._kernels = [(template, cupy.RawKernel(kernel_source(template), "loop")) for template in templates]
        self.codes = {template: code for code, template in enumerate(templates)}

    def stage(self, table: np.ndarray, shared: bool) -> Callable[[], None]:
        launches, at = [], 0
        while at < len(table):
            template, kernel = self._kernels[table[at]]
            given, at = table[at + 1 : at + 1 + template.count], at + 1 + template.count
            size = math.prod(
                n + (0 if i is None else int(given[i])) for n, i in template.numbers[: template.kernel.rank]
            )
            blocks = min(-(-size // _BLOCK), _MOST_BLOCKS)
            turns = np.int64(min(-(-size // (blocks * _BLOCK)), _MOST_TURNS))
            launches.append((kernel, (blocks,), (_BLOCK if size > _WARP else _WARP,), (self._memory, turns, *given)))

        def run() -> None:
            for kernel, grid, block, arguments in launches:
                kernel(grid, block, arguments)

        return run
