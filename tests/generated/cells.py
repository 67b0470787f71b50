"""Random cells, by seed. Each statement is tried in plain Python, and kept if it runs and its numbers stay moderate."""

import functools
import math
import random
import warnings

import numpy as np

PARAMETERS = ("a", "b", "w", "M", "v", "ps")
SETUP = """\
import math, threading, types
from concurrent.futures import ThreadPoolExecutor
import numpy as np
def wave(*shape):
    return np.cos(np.arange(math.prod(shape)) * 1.7 + len(shape)).reshape(shape)
def soft(x, gain=0.8):
    return gain * x / (1 + x * x)
def halve(x, by):
    x *= 0.5
    x += by
def scaler(by):
    return lambda x: x * by + b
def weighed(x):
    return np.sum(np.sin(x) * wave(*np.shape(x))) / math.sqrt(np.size(x))
single = np.float32
a, b, ps = 0.73, np.float64(-0.41), [0.37, np.float64(1.19)]
w, M, v = wave(4) + 0.13, wave(2, 3) * 0.9, wave(5120) * 0.7
t, kept = wave(64, 80), wave(3, 4) * 0.6
edge = kept[::-1, 1]
state, model = {"s": 0.21, "row": wave(3)}, types.SimpleNamespace(s=0.57, row=wave(4))"""
_ARRAYS = ("w", "M", "kept", "edge", "state['row']", "model.row")
_SCALARS = ("a", "b", "ps[0]", "ps[-1]", "state['s']", "model.s")


@functools.lru_cache(256)
def compiled(source, mode="exec"):
    return compile(source, "<plain>", mode)


def fresh():
    namespace = {}
    exec(compiled(SETUP), namespace)
    return namespace


def run(cell, namespace):
    """The value of a cell's last line, in plain Python."""
    statements, _, last = cell.rpartition("\n")
    exec(compiled(statements), namespace)
    return eval(compiled(last, "eval"), namespace)


def cell_for(seed):
    return _Writer(seed).cell()


def _guarded():
    namespace = fresh()
    for name in ("w", "M", "v"):
        namespace[name].flags.writeable = False  # the magic refuses a write to a parameter
    return namespace


def _indented(lines):
    return "\n".join("    " + line for line in "\n".join(lines).splitlines())


class _Writer:
    """`arrays`, `scalars`, `lists` and `functions` hold expressions for the values that a statement may use."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.long, self.single, self.threads = (self.chance(p) for p in (0.25, 0.25, 0.2))
        self.arrays = [*_ARRAYS, *(("v", "t") * 2 if self.long else ())]
        self.scalars, self.lists, self.functions = list(_SCALARS), [], ["soft"]
        self.lines, self.count, self.namespace = [], 0, _guarded()

    def cell(self):
        kinds = [self.new_array, self.new_view, self.new_broadcast, self.new_scalar, self.write, self.write]
        kinds += [self.loop, self.container, self.closure, *[self.threaded] * self.threads]
        weights = [self.random.random() ** 2 + 0.05 for _ in kinds]  # so that some cells dwell on one kind
        length = self.random.randint(4, 12)
        while len(self.lines) < length:
            self.attempt(self.random.choices(kinds, weights)[0])
        terms = [f"weighed({x})" for x in dict.fromkeys(self.arrays) if x not in PARAMETERS and self.chance(0.8)]
        terms += [f"np.sin({x})" for x in self.scalars if x not in PARAMETERS and self.chance(0.8)]
        terms += [f"sum({x})" for x in self.lists]
        # A missing gradient is diagnosed by an eager run, so only a loss that has every parameter tests a replay.
        terms.append("a * b * sum(ps) + w @ w + M.sum() + v.mean()" if self.chance(0.85) else "a")
        return "\n".join([*self.lines, " + ".join(terms)])

    def attempt(self, kind):
        pools = (self.arrays, self.scalars, self.lists, self.functions)
        before = [list(pool) for pool in pools]
        namespace = _guarded()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                line = kind()
                exec("\n".join([*self.lines, line]), namespace)
                values = [np.asarray(eval(x, namespace)) for x in self.arrays + self.scalars + self.lists]
                good = all(x.dtype.kind in "fi" and 0 < x.size < 40_000 and abs(x).max() < 30 for x in values)
            except (ArithmeticError, LookupError, TypeError, ValueError, Warning):
                good = False
        if good:
            self.lines.append(line)
            self.namespace = namespace
        else:
            for pool, old in zip(pools, before, strict=True):
                pool[:] = old

    def chance(self, p):
        return self.random.random() < p

    def pick(self, *options):
        """One of the options. A function is called, so that only the chosen one is worked out."""
        option = self.random.choice(options)
        return option() if callable(option) else option

    def recent(self, pool):
        return self.random.choice(pool[-3:] if self.chance(0.6) else pool)

    def name(self, letter, pool=None):
        self.count += 1
        if pool is not None:
            pool.append(f"{letter}{self.count}")
        return f"{letter}{self.count}"

    def value(self, expression):
        return eval(expression, self.namespace)

    def shape(self, expression):
        return np.shape(self.value(expression))

    def constant(self):
        return f"{self.random.uniform(-1, 1):.4f}"

    def index(self, n, turn=None):
        if turn and self.chance(0.7):
            return self.pick(f"{turn} % {n}", f"-1 - {turn} % {n}", f"({turn} + 1) % {n}", f"np.int64({turn} % {n})")
        return str(self.random.randrange(-n, n))

    def entry(self, turn=None, written=False):
        pool = self.lists if self.lists and self.chance(0.3) else self.arrays
        x = self.recent([x for x in pool if not written or self.writable(x)])
        indices = [self.index(n, turn) for n in self.shape(x)] or ["()"]
        return f"{x}[{self.pick(', ', '][').join(indices) if pool is self.arrays else ']['.join(indices)}]"

    def writable(self, x):
        value = self.value(x)
        return isinstance(value, list) or value.flags.writeable

    def scalar(self, depth=2, turn=None):
        if depth == 0 or self.chance(0.15):
            return self.pick(
                *[lambda: self.recent(self.scalars), lambda: self.entry(turn)] * 3,
                lambda: self.pick(self.constant(), "2", f"np.float64({self.constant()})", turn or "1"),
            )
        x, y = self.scalar(depth - 1, turn), self.scalar(depth - 1, turn)
        return self.pick(
            *[f"({x} {sign} {y})" for sign in "+-**"],
            f"({x} / (1.5 + ({y}) ** 2))",
            f"{self.pick('math', 'np')}.{self.pick('sin', 'cos', 'tanh')}({x})",
            self.pick(f"math.exp(-abs({x}))", f"math.log(2 + math.sin({x}))", f"math.sqrt(1 + ({x}) ** 2)"),
            self.pick(f"math.hypot({x}, 1.5)", f"math.atan2({x}, 2 + math.cos({y}))", f"math.erf({x})"),
            self.pick(f"min({x}, {y})", f"max({x}, {y}, {self.constant()})", f"abs({x})", f"(-{x})"),
            self.pick(f"({x}) ** {self.pick(0, 1, 2, 3)}", f"(1.2 + abs({x})) ** {self.pick(-1, 0.5, -1.5, y)}"),
            self.pick(f"(2 ** {x})", f"pow({x}, 2)", f"({x} % 0.8317)", f"sum([{x}, {y}])"),
            f"({x} if {y} > {self.constant()} else {y})",
            f"{self.recent(self.functions)}({x})",
            f"{self.pick('float', 'np.float64', *['single'] * 4 * self.single)}({x})",
            lambda: f"{self.view()}.{self.pick('mean', 'mean', 'sum', 'max')}()",
        )

    def stretch(self, n):
        start = self.random.randrange(min(n, 3))
        return self.pick(":", "::-1", "::2", "::-2", f"{start}:", f":{n - start}", f"{-1 - start}::-1", f"{start}::3")

    def view(self, x=None):
        x = x or self.recent(self.arrays)
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            x += self.step(self.shape(x))
        return x

    def step(self, shape):
        size = math.prod(shape)
        rows = self.pick(*[n for n in (1, 2, 3, 4, 64) if size % n == 0])
        sliced = f"[{', '.join(map(self.stretch, shape)) or '...'}]"
        steps = [sliced, sliced, ".T", ".ravel()", ".real", f".reshape({rows}, -1)"]
        if len(shape) == 1:
            steps.append(self.pick("[None]", "[:, None]"))
        if len(shape) > 1:
            steps += [f"[{self.index(shape[0])}]", f"[..., {self.index(shape[-1])}]", ".diagonal()", ".swapaxes(0, -1)"]
        return self.pick(*steps)

    def fitting(self, shape):
        """An expression that broadcasts to a shape. It may overlap what it is written to."""
        for _ in range(12 if self.chance(0.75) else 0):
            found = self.shape(x := self.view())
            if found and found == shape[-len(found) :]:
                return x
        return self.pick(self.scalar(1), f"wave({', '.join(map(str, shape))}) * {self.scalar(0)}")

    def new_array(self):
        x = self.view()
        y = self.fitting(self.shape(x))
        made = self.pick(
            f"{x} {self.pick(*'+-*')} {y}",
            f"np.{self.pick('sin', 'tanh', 'abs', 'square')}({x}) * {y}",
            self.pick(f"{x}.copy()", f"np.array({x}, order='F')", f"np.zeros_like({x})", f"np.ones({self.shape(x)})"),
            self.pick(f"np.where({x} > {self.constant()}, {x}, {y})", f"np.maximum({x}, {y})"),
            self.pick(f"np.cumsum({x}, -1) / {x}.shape[-1]", f"{x}.mean(0, keepdims=True)", f"np.stack([{x}, {x}])"),
            self.pick(f"np.array([{self.scalar(1)}, {self.scalar(1)}, 1])", f"np.full((2, 2), {self.scalar(1)})"),
            f"{self.recent(self.functions)}({x})",
            *[f"{x}.astype(single)"] * 3 * self.single,
        )
        return f"{self.name('x', self.arrays)} = {made}"

    def new_view(self):
        x = self.view()
        x += self.step(self.shape(x))
        return f"{self.name('x', self.arrays)} = {x}"

    def new_broadcast(self):
        x = self.pick(
            self.view,
            lambda: self.scalar(1),
            lambda: f"[{self.scalar(0)}, {self.scalar(1)}]",
            lambda: self.recent(["ps", *self.lists]),
        )
        shape = (self.pick(1, 2, 3, 2600 if self.long else 2), *[3 if n == 1 else n for n in self.shape(x) or (1,)])
        if math.prod(shape) > 40_000:
            raise ValueError("too large")
        spread = self.pick(*[f"np.broadcast_to({x}, {shape})"] * 3, f"np.broadcast_arrays({x}, np.ones({shape}))[0]")
        spread = self.view(spread)
        return f"{self.name('x', self.arrays)} = {spread}{' * 1' if 'broadcast_arrays' in spread else ''}"

    def new_scalar(self):
        made = self.scalar(3)
        return f"{self.name('s', self.scalars)} = {made}"

    def write(self):
        x = self.view(self.recent([x for x in self.arrays if self.writable(x)]))
        if not self.writable(x):
            raise ValueError("read-only, which np.add.at would overlook")
        shape = self.shape(x)
        picks = [int(self.index(shape[0])) for _ in range(3)]
        key = self.pick("...", self.stretch(shape[0]), picks, f"np.array({picks})", f"{x} > {self.constant()}")
        sign = self.pick("=", "=", "+=", "-=", "*=")
        part = () if ">" in str(key) else self.shape(f"{x}[{key}]")  # what a mask picks depends on the parameters
        y, first, second = self.fitting(shape), self.entry(written=True), self.entry(written=True)
        return self.pick(
            *[lambda: f"{x}[{key}] {sign} {self.fitting(part)}"] * 4,
            f"{first} {sign} {self.scalar()}",
            self.pick(f"np.{self.pick('add', 'multiply')}({x}, {y}, out={x})", f"np.sin({y}, out={x})"),
            self.pick(f"{first}, {second} = {second}, {first}", f"{x}[[0, -1]] = {x}[[-1, 0]]"),
            self.pick(f"{x}[0], {x}[-1] = {x}[-1], {x}[0]", f"{x}[1:] {sign} {x}[:-1]"),
            self.pick(f"halve({x}, {y})", f"np.copyto({x}, {y})", f"{x}.fill({self.scalar(1)})"),
            f"np.add.at({x}, {picks}, {self.scalar(1)})",
        )

    def loop(self):
        start = self.pick(self.scalar(0), "0", "0.0")
        total, turn = self.name("s", self.scalars), self.name("i")
        self.namespace |= {total: 0.5, turn: 0}

        def statement():
            target = self.pick(total, total, lambda: self.entry(turn, written=True))
            made = self.scalar(2, turn)
            return self.pick(f"{target} = {made}", f"{target} += 0.1 * {made}", f"{target} *= math.cos({made})")

        body = [statement() for _ in range(self.random.randint(1, 3))]
        if self.chance(0.4):
            other = self.pick(statement, statement, "continue", "break")
            test = f"if {self.scalar(1, turn)} < {self.constant()}:"
            body.insert(self.pick(0, 1), "\n".join([test, _indented([statement()]), "else:", _indented([other])]))
        turns = self.pick("range(3)", "range(1, 7)", "range(4, -1, -1)", "np.arange(4)", "range(12)")
        return f"{total} = {start}\nfor {turn} in {turns}:\n{_indented(body)}"

    def container(self):
        x, s, r, name = self.view(), self.scalar(1), self.scalar(1), self.name("c")
        options = [
            (f"{name} = [{s}, {r}, 1, 0.5]", self.lists, name),
            (f"{name} = [{s} * k for k in range(3)]", self.lists, name),
            (f"{name} = {x}.ravel()[:4].tolist()", self.lists, name),
            (f"{name} = list({x}.ravel()[:3])\n{name}.append({s})\n{name}.reverse()", self.lists, name),
            (f"{name} = [[{s}, 0.0], [1, {r}]]\n{name}[-1][0] += {name}[0][0]", self.lists, f"{name}[1]"),
            (f"{name} = {{'x': ({x}, {s})}}", self.arrays, f"{name}['x'][0]"),
            (f"{name} = types.SimpleNamespace(x=[{x}], s={s})", self.arrays, f"{name}.x[-1]"),
            (f"{name}, *_rest = {s}, {x}", self.scalars, name),
            (f"{self.pick('model.s', _SCALARS[-2])} {self.pick('=', '+=', '*=')} {s}", [], None),
        ]
        line, pool, made = self.random.choice(options)
        pool.append(made)
        return line

    def closure(self):
        s, name = self.scalar(1), self.name("f", self.functions)
        return self.pick(
            f"{name} = scaler({s})",
            f"{name} = lambda x, by={s}: np.sin(x * by)",
            f"def {name}(x):\n    return x * {self.recent(self.scalars)} + a",
            f"def make_{name}(total):\n    def step(x):\n        nonlocal total\n"
            f"        total = 0.5 * total + np.mean(x)\n        return x * np.cos(total)\n    return step\n"
            f"{name} = make_{name}({s})",
        )

    def threaded(self):
        """Threads that fill their own rows. They call none of the closures, whose state would make order matter."""
        functions, self.functions = self.functions, ["soft"]
        try:
            x, s, r = self.view(), self.scalar(2, "j"), self.scalar(1, "j")
        finally:
            self.functions = functions
        rows, size = self.name("x", self.arrays), math.prod(self.shape(x))
        fill = self.pick(
            f"{rows}[j] = np.sin({rows}[j] + {x}.ravel() * {s})",
            f"row = {rows}[j]\nrow += {x}.ravel()\nrow *= math.cos({s})",
            f"for k in range({min(size, 6)}):\n    {rows}[j, k] = {rows}[j, k - 1] * {r} + {s}",
        )
        fill = f"for _ in range(8):\n{_indented([f'{rows}[j] *= 0.5', fill])}"  # long enough for threads to overlap
        start = self.pick(
            f"with ThreadPoolExecutor(3) as _pool:\n    list(_pool.map(fill_{rows}, range(3)))",
            f"_threads = [threading.Thread(target=fill_{rows}, args=(j,)) for j in range(3)]\n"
            "for _thread in _threads:\n    _thread.start()\nfor _thread in _threads:\n    _thread.join()",
        )
        define = f"{rows} = np.zeros((3, {size}))\ndef fill_{rows}(j):\n{_indented([fill])}"
        run(f"{define}\n[fill_{rows}(j) for j in range(3)]", dict(self.namespace))  # a thread would swallow an error
        return f"{define}\n{start}"
