"""Kernels as LLVM's intermediate code, in explicit vectors, so that compiling them needs no optimiser."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from diffmagic.compiler.loops import ADJACENT, FIXED, SOLVE, Template
from diffmagic.compiler.operations import FORMULAS
from diffmagic.compiler.series import SERIES

WIDTH = 8  # entries at a time
_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_COMPARISONS = {"<": "olt", "<=": "ole", ">": "ogt", ">=": "oge", "==": "oeq", "!=": "une"}
_INTRINSICS = ("ceil", "copysign", "fabs", "floor", "fmuladd", "sqrt")
# For each dtype: its type in memory, and the conversions to a double and back.
_TYPES = {
    "d": ("double", "bitcast", "bitcast"),
    "f": ("float", "fpext", "fptrunc"),
    "?": ("i8", "uitofp", "fptoui"),
    "i": ("i32", "sitofp", ""),
    "l": (f"i{8 * struct.calcsize('l')}", "sitofp", ""),
    "q": ("i64", "sitofp", ""),
}


def module_source(templates: Sequence[Template]) -> str:
    """Functions k0, k1 and so on. Each takes the memory and its arguments, and returns how many those are."""
    declarations: set[str] = set()
    functions = [_Function(template, declarations).source(f"k{i}") for i, template in enumerate(templates)]
    functions += [_solver(declarations)] if any(template.kernel.steps == SOLVE for template in templates) else []
    return "\n".join([*sorted(declarations), *functions, '!0 = !{!"branch_weights", i32 1000, i32 1}'])


class _Code:
    """The lines of one function."""

    def __init__(self, declarations: set[str]) -> None:
        self.declarations, self.lines, self.block, self._count = declarations, ["entry:"], "%entry", 0

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def let(self, expression: str) -> str:
        self.lines.append(f"{(name := self.name())} = {expression}")
        return name

    def enter(self, block: str, jump: str = "") -> None:
        """End the present block with a jump, by default to `block`, and go on in `block`."""
        self.lines += [jump or f"br label {block}", f"{block[1:]}:"]
        self.block = block

    def loop(
        self, start: str, end: str, step: int, kind: str, carried: list[str], body: Callable[..., list[str]]
    ) -> list[str]:
        """`body` takes the index and the `carried` values, which have the type `kind`, and gives their next values."""
        before, (head, inside, after, index) = self.block, (self.name() for _ in range(4))
        values = [self.name() for _ in carried]
        self.enter(head)
        at, more = len(self.lines), self.let(f"icmp slt i64 {index}, {end}")
        self.enter(inside, f"br i1 {more}, label {inside}, label {after}, !prof !0")
        changed = [*body(index, values), self.let(f"add nsw i64 {index}, {step}")]
        self.lines[at:at] = [
            f"{name} = phi {'i64' if name is index else kind} [{first}, {before}], [{later}, {self.block}]"
            for name, first, later in zip([*values, index], [*carried, start], changed, strict=True)
        ]
        self.enter(after, f"br label {head}")
        return values


class Vectors:
    """A `Language` of vectors of one width. What has been computed once isn't computed again."""

    def __init__(self, code: _Code, width: int, series: bool) -> None:
        self.code, self.width, self._series = code, width, series
        self.doubles, self.integers, self.truths = (self.of(kind) for kind in ("double", "i64", "i1"))
        self._known: dict[str, str] = {}

    def of(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def let(self, expression: str) -> str:
        if expression not in self._known:
            self._known[expression] = self.code.let(expression)
        return self._known[expression]

    def spell(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        entry = f"i64 {value}" if isinstance(value, int) else f"double 0x{struct.pack('>d', value).hex()}"
        return f"<{', '.join([entry] * self.width)}>"

    def binary(self, sign: str, a: Any, b: Any) -> str:
        return self.let(f"{_ARITHMETIC[sign]} {self.doubles} {self.spell(a)}, {self.spell(b)}")

    def compare(self, sign: str, a: Any, b: Any) -> str:
        return self.let(f"fcmp {_COMPARISONS[sign]} {self.doubles} {self.spell(a)}, {self.spell(b)}")

    def choose(self, condition: str, a: Any, b: Any) -> str:
        return self.let(
            f"select {self.truths} {condition}, {self.doubles} {self.spell(a)}, {self.doubles} {self.spell(b)}"
        )

    def single(self, a: str) -> str:
        return self.convert("fpext", "float", self.convert("fptrunc", "double", a, "float"), "double")

    def convert(self, how: str, kind: str, value: str, to: str) -> str:
        return value if kind == to else self.let(f"{how} {self.of(kind)} {value} to {self.of(to)}")

    def bits(self, value: str, *operations: tuple[str, int]) -> str:
        """A double whose bits come from integer operations on those of `value`."""
        value = self.convert("bitcast", "double", value, "i64")
        for operation, operand in operations:
            value = self.let(f"{operation} {self.integers} {value}, {self.spell(operand)}")
        return self.convert("bitcast", "i64", value, "double")

    def call(self, name: str, *args: Any) -> str:
        if name in _INTRINSICS:
            return self._invoke(f"llvm.{name}.v{self.width}f64", self.doubles, [self.spell(arg) for arg in args])
        return SERIES[name](self, *args) if self._series and name in SERIES else self._library(name, args)

    def _invoke(self, name: str, kind: str, args: list[str]) -> str:
        self.code.declarations.add(f"declare {kind} @{name}({', '.join([kind] * len(args))})")
        return self.let(f"call {kind} @{name}({', '.join(f'{kind} {arg}' for arg in args)})")

    def _library(self, name: str, args: Sequence[str]) -> str:
        lanes = zip(*(self.lanes(arg, "double") for arg in args), strict=True)
        return self.joined([self._invoke(name, "double", list(lane)) for lane in lanes], "double")

    def within(self, condition: str, value: str, name: str, argument: str) -> str:
        """`value` where the condition holds, as it nearly always does, and elsewhere the library's function."""
        code, whole, known = self.code, f"i{self.width}", dict(self._known)
        before, slow, after = code.block, code.name(), code.name()
        everywhere = code.let(f"icmp eq {whole} {code.let(f'bitcast {self.truths} {condition} to {whole}')}, -1")
        code.enter(slow, f"br i1 {everywhere}, label {after}, label {slow}, !prof !0")
        mended = self.choose(condition, value, self._library(name, [argument]))
        code.enter(after)
        self._known = known
        return code.let(f"phi {self.doubles} [{value}, {before}], [{mended}, {slow}]")

    def lanes(self, value: str, kind: str) -> list[str]:
        return [self.let(f"extractelement {self.of(kind)} {value}, i32 {lane}") for lane in range(self.width)]

    def joined(self, lanes: Sequence[str], kind: str) -> str:
        value = "undef"
        for lane, entry in enumerate(lanes):
            value = self.let(f"insertelement {self.of(kind)} {value}, {kind} {entry}, i32 {lane}")
        return value

    def total(self, value: str) -> str:
        """The sum of the lanes, as a vector of one."""
        width = self.width
        while width > 1:
            kind, width = f"<{width} x double>", width // 2
            masks = (", ".join(f"i32 {start + lane}" for lane in range(width)) for start in (0, width))
            low, high = (self.let(f"shufflevector {kind} {value}, {kind} undef, <{width} x i32> <{m}>") for m in masks)
            value = self.let(f"fadd <{width} x double> {low}, {high}")
        return value


def _solver(declarations: set[str]) -> str:
    """Gaussian elimination with row pivoting. `a` is n by n, and `b` is n by m and becomes the solution."""
    code, one = _Code(declarations), "<1 x double>"
    let, widths = code.let, {"%a": "%n", "%b": "%m"}

    def at(array: str, i: str, j: str) -> str:
        entry = let(f"add i64 {let(f'mul i64 {i}, {widths[array]}')}, {j}")
        return let(f"getelementptr {one}, {one}* {let(f'bitcast i8* {array} to {one}*')}, i64 {entry}")

    def get(array: str, i: str, j: str) -> str:
        return let(f"load {one}, {one}* {at(array, i, j)}, align 8")

    def put(array: str, i: str, j: str, value: str) -> None:
        code.lines.append(f"store {one} {value}, {one}* {at(array, i, j)}, align 8")

    def each(start: str, end: str, body: Callable[[str], object]) -> None:
        code.loop(start, end, 1, "", [], lambda index, _: [body(index)][:0])  # type: ignore[arg-type,return-value]

    def row(body: Callable[[str, str], object], arrays: Sequence[str] = tuple(widths)) -> None:
        for array in arrays:
            each("0", widths[array], functools.partial(body, array))

    def subtract(i: str, k: str, factor: str, array: str, j: str) -> None:
        put(array, i, j, let(f"fsub {one} {get(array, i, j)}, {let(f'fmul {one} {factor}, {get(array, k, j)}')}"))

    def swap(i: str, k: str, array: str, j: str) -> None:
        upper, lower = get(array, k, j), get(array, i, j)
        put(array, k, j, lower)
        put(array, i, j, upper)

    def larger(k: str, i: str, best: list[str]) -> list[str]:
        to = Vectors(code, 1, False)
        more = to.compare(">", *(to.call("fabs", get("%a", index, k)) for index in (i, best[0])))
        return [let(f"select i1 {to.lanes(more, 'i1')[0]}, i64 {i}, i64 {best[0]}")]

    def eliminate(k: str) -> None:
        below = let(f"add i64 {k}, 1")
        (pivot,) = code.loop(below, "%n", 1, "i64", [k], functools.partial(larger, k))
        row(functools.partial(swap, pivot, k))
        diagonal = get("%a", k, k)
        each(
            below,
            "%n",
            lambda i: row(functools.partial(subtract, i, k, let(f"fdiv {one} {get('%a', i, k)}, {diagonal}"))),
        )

    def substitute(done: str) -> None:
        k, to = let(f"sub i64 {let('sub i64 %n, 1')}, {done}"), Vectors(code, 1, False)
        diagonal = get("%a", k, k)
        diagonal = to.choose(to.compare("==", diagonal, 0.0), math.nan, diagonal)  # LAPACK raises, in the eager run
        row(lambda b, j: put(b, k, j, let(f"fdiv {one} {get(b, k, j)}, {diagonal}")), ["%b"])
        each("0", k, lambda i: row(functools.partial(subtract, i, k, get("%a", i, k)), ["%b"]))

    each("0", "%n", eliminate)
    each("0", "%n", substitute)
    return "\n".join(["define void @solve(i8* %a, i8* %b, i64 %n, i64 %m) noinline {", *code.lines, "ret void", "}"])


class _Function:
    def __init__(self, template: Template, declarations: set[str]) -> None:
        self.template, self.kernel, self.code = template, template.kernel, _Code(declarations)
        self.kinds = [_TYPES[kind] for kind, _ in self.kernel.operands]
        self.shape = [self._number(*number) for number in template.numbers[: self.kernel.rank]]
        operands = [template.operand(i) for i in range(len(self.kinds))]
        self.starts = [numbers[0] for numbers in operands]
        self.strides = [[self._number(*number) for number in numbers[1:]] for numbers in operands]
        # The sums over the innermost axis, which stay in registers along it.
        self.sums = [
            s for s in self.kernel.steps if s[0] in ("sum", "total") and self.kernel.operands[s[1]][1] == FIXED
        ]

    def source(self, name: str) -> str:
        if self.kernel.steps == SOLVE:
            (n, m), matrix, right = self.shape, self._start(0), self._start(1)
            self.code.lines.append(f"call void @solve(i8* {matrix}, i8* {right}, i64 {n}, i64 {m})")
        elif self.kernel.rank:
            self._axis(0, [self._start(i) for i in range(len(self.kinds))])
        else:
            self._entries(Vectors(self.code, 1, False), self._start, {}, [])
        lines = [*self.code.lines, f"ret i64 {self.template.count}"]
        return "\n".join([f"define i64 @{name}(i8* noalias %memory, i64* noalias %arguments) {{", *lines, "}"])

    def _number(self, constant: int, argument: int | None) -> str:
        if argument is None:
            return str(constant)
        let = self.code.let
        return let(
            f"add i64 {let('load i64, i64* ' + let(f'getelementptr i64, i64* %arguments, i64 {argument}'))}, {constant}"
        )

    def _start(self, operand: int) -> str:
        return self._moved("%memory", self._number(*self.starts[operand]))

    def _moved(self, pointer: str, stride: str, count: Any = 1) -> str:
        offset = stride if count == 1 else self.code.let(f"mul nsw i64 {count}, {stride}")
        return self.code.let(f"getelementptr i8, i8* {pointer}, i64 {offset}")

    def _axis(self, axis: int, pointers: list[str]) -> list[str]:
        def moved(index: str) -> list[str]:
            return [self._moved(p, strides[axis], index) for p, strides in zip(pointers, self.strides, strict=True)]

        code, n = self.code, self.shape[axis]
        if axis < self.kernel.rank - 1:
            return code.loop("0", n, 1, "", [], lambda index, _: self._axis(axis + 1, moved(index)))
        split = str(int(n) & -WIDTH) if n.isdigit() else code.let(f"and i64 {n}, {-WIDTH}")
        totals = ["zeroinitializer"] * len(self.sums)
        for start, end, width in (("0", split, WIDTH), (split, n, 1)):
            if start != end:
                totals = self._stretch(start, end, width, pointers, moved, totals)
        one = Vectors(code, 1, False)
        for (op, operand, _), total in zip(self.sums, totals, strict=True):
            total = one.binary("+", self._load(one, operand, pointers[operand]), total) if op == "sum" else total
            self._store(one, operand, pointers[operand], total)
        return []

    def _stretch(self, start: str, end: str, width: int, pointers: list[str], moved: Any, totals: list[str]) -> Any:
        """A part of the innermost axis. Gives `totals` with its sums added."""
        outside = Vectors(self.code, width, True)
        fixed = {
            step[1]: self._load(outside, step[1], pointers[step[1]])
            for step in self.kernel.steps
            if step[0] == "load" and self.kernel.operands[step[1]][1] == FIXED
        }

        def body(index: str, sums: list[str]) -> list[str]:
            return self._entries(Vectors(self.code, width, True), moved(index).__getitem__, fixed, sums)

        sums = self.code.loop(start, end, width, outside.doubles, ["zeroinitializer"] * len(totals), body)
        added = zip(totals, map(outside.total, sums), strict=True)
        return [b if a == "zeroinitializer" else self.code.let(f"fadd <1 x double> {a}, {b}") for a, b in added]

    def _entries(self, to: Vectors, at: Callable[[int], str], fixed: dict[int, str], sums: list[str]) -> list[str]:
        """The kernel's steps for one vector of entries. Gives `sums` with these entries added."""
        values: list[str] = []
        running = dict(zip(self.sums, sums, strict=True))
        for step in self.kernel.steps:
            (op, first, *rest), value = step, ""
            if op in FORMULAS:
                value = FORMULAS[op](to, *(values[i] for i in step[1:]))
            elif op == "load":
                value = fixed.get(first) or self._load(to, first, at(first))
            elif step in running:
                running[step] = to.binary("+", running[step], values[rest[0]])
            elif op in ("store", "sum"):
                new = values[rest[0]]
                new = to.binary("+", self._load(to, first, at(first)), new) if op == "sum" else new
                self._store(to, first, at(first), new)
            else:
                offsets = [self._read("i64", lane) for lane in self._lanes(to, rest[0], at(rest[0]))]
                lanes = list(map(self._moved, self._lanes(to, first, at(first)), offsets))
                if op == "take":
                    value = self._gather(to, first, lanes)
                else:
                    self._spread(to, first, lanes, values[rest[1]], op == "scatter")
            values.append(value)
        return list(running.values())

    def _lanes(self, to: Vectors, operand: int, pointer: str) -> list[str]:
        return [self._moved(pointer, self.strides[operand][-1], i) if i else pointer for i in range(to.width)]

    def _read(self, kind: str, pointer: str) -> str:
        return self.code.let(f"load {kind}, {kind}* {self.code.let(f'bitcast i8* {pointer} to {kind}*')}, align 1")

    def _write(self, kind: str, pointer: str, value: str) -> None:
        pointer = self.code.let(f"bitcast i8* {pointer} to {kind}*")
        self.code.lines.append(f"store {kind} {value}, {kind}* {pointer}, align 1")

    def _gather(self, to: Vectors, operand: int, lanes: list[str]) -> str:
        kind, widen, _ = self.kinds[operand]
        read = {lane: self._read(kind, lane) for lane in dict.fromkeys(lanes)}
        return to.convert(widen, kind, to.joined([read[lane] for lane in lanes], kind), "double")

    def _spread(self, to: Vectors, operand: int, lanes: list[str], value: str, add: bool) -> None:
        kind, _, narrow = self.kinds[operand]
        for lane, entry in zip(lanes, to.lanes(to.convert(narrow, "double", value, kind), kind), strict=True):
            self._write(kind, lane, self.code.let(f"fadd {kind} {self._read(kind, lane)}, {entry}") if add else entry)

    def _load(self, to: Vectors, operand: int, pointer: str) -> str:
        (kind, widen, _), movement = self.kinds[operand], self.kernel.operands[operand][1]
        if movement == ADJACENT or to.width == 1:
            return to.convert(widen, kind, self._read(to.of(kind), pointer), "double")
        return self._gather(
            to, operand, [pointer] * to.width if movement == FIXED else self._lanes(to, operand, pointer)
        )

    def _store(self, to: Vectors, operand: int, pointer: str, value: str) -> None:
        kind, _, narrow = self.kinds[operand]
        if self.kernel.operands[operand][1] == ADJACENT or to.width == 1:
            self._write(to.of(kind), pointer, to.convert(narrow, "double", value, kind))
        else:
            self._spread(to, operand, self._lanes(to, operand, pointer), value, False)
