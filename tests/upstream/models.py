"""Notebooks as lists of cells, split at `---`. The last is the loss. Each starts after `SETUP` and `PARAMETERS`."""

SETUP = """
import collections, copy, dataclasses, functools, types, typing
import pandas as pd
import scipy.integrate, scipy.interpolate, scipy.linalg
import diffmagic
t = np.linspace(0.5, 2, 4)
"""
PARAMETERS = "a, w = 0.7, np.array([0.3, -0.8, 1.1, 0.4])"

# The text at the place to blame, and the cells.
LINKED = {
    "chain": ("z", "x = a * 2 --- y = np.sin(x * w) --- z = y + t --- z @ w * a"),
    "copy-of-a-number": ("b", "b = a --- b * a * w.sum()"),
    "copy-of-an-array": ("v", "v = w.copy() --- v @ w * a"),
    "entry": ("first", "first, *rest = w --- first * w[1] * a"),
    "function-of-globals": ("y", "def curve(x):\n    return np.exp(-a * x) * w --- y = curve(t) --- y @ w * a"),
    "function-sets-a-global": (
        "scale",
        "def prepare():\n    global scale\n    scale = a ** 2\nprepare() --- scale * w.sum() * a",
    ),
    "read-by-a-function": ("rate", "rate = a / 2\ndef model(x):\n    return np.exp(-rate * x) --- model(t) @ w * a"),
    "function-fills-its-argument": (
        "out[i]",
        "def fill(out):\n    for i in range(4):\n        out[i] = a * w[i]\nbuffer = np.zeros(4) --- fill(buffer) --- buffer @ w",
    ),
    "append": ("ys.append", "ys = [] --- for x in t:\n    ys.append(np.sin(a * x)) --- np.array(ys) @ w * a"),
    "comprehension": ("a * x", "ys = [a * x for x in t] --- sum(ys) * w.sum() * a"),
    "while": ("u", "u, n = t.copy(), 0\nwhile n < 5:\n    u = u - 0.1 * a * u * w\n    n += 1 --- u @ w"),
    "in-place": ("u", "u = t.copy() --- u *= a --- u += w --- u @ w * a"),
    "write-through-a-view": ("inner", "u = t.copy()\ninner = u[1:] --- inner += a --- u @ w * a"),
    "alias-of-what-is-filled": ("u[0]", "u = t.copy()\nsame = {'u': u} --- u[0] = a --- same['u'] @ w * a"),
    "ufunc-out": ("np.multiply", "u = np.empty(4) --- np.multiply(t, a, out=u) --- u @ w * a"),
    "add-at": ("np.add.at", "u = np.zeros(4)\nnp.add.at(u, [0, 0, 1, 3], w) --- u @ w * a"),
    "dict-entry": ("cfg['k']", "cfg = {'n': 3} --- cfg['k'] = a ** 2 --- cfg['k'] * cfg['n'] * w.sum() * a"),
    "dict-literal": ("a / 3", "cfg = {'n': 3, 'k': a / 3} --- cfg['k'] * w.sum() * a"),
    "dict-by-keywords": (
        "dict(",
        "cfg = dict(k=a / 3, n=2)\ndef f(k, n):\n    return k ** n --- f(**cfg) * w.sum() * a",
    ),
    "dict-in-a-loop": (
        "out[name]",
        "out = {}\nfor name, x in zip('pqrs', t):\n    out[name] = a * x --- out['q'] * w.sum() * a",
    ),
    "namespace": ("box.k", "box = types.SimpleNamespace(n=2) --- box.k = a * w --- box.k @ w * box.n"),
    "column": ("df['y']", "df = pd.DataFrame({'x': t}) --- df['y'] = df.x ** a --- df.y @ w * a"),
    "column-by-assign": (
        "df",
        "df = pd.DataFrame({'x': t}) --- df = df.assign(y=lambda d: d.x * a) --- df['y'].to_numpy() @ w * a",
    ),
    "column-in-all-values": (
        "df['y']",
        "df = pd.DataFrame({'x': t}) --- df['y'] = df.x * a --- np.sum(w @ df.values) * a",
    ),
    "spline": ("curve", "curve = scipy.interpolate.CubicSpline(t, w * a) --- curve(1.2) * a * w[0]"),
    "factors": ("lu", "lu = scipy.linalg.lu_factor(np.diag(w) + a) --- scipy.linalg.lu_solve(lu, t) @ w"),
    "solver-with-a-callback": (
        "y",
        "def rhs(x, y):\n    return -a * y\ny = scipy.integrate.solve_ivp(rhs, (0, 1), [1.0], rtol=1e-10, atol=1e-12).y[0, -1] --- y * a * w.sum()",
    ),
    "closure-over-a-number": ("a", "def make(k):\n    return lambda x: k * x\nf = make(a) --- f(t) @ w * a"),
    "default": ("a", "def f(x, k=a):\n    return k * x --- f(t) @ w * a"),
    "partial": ("functools.partial", "f = functools.partial(np.multiply, a) --- f(t) @ w * a"),
    "method-stores": (
        "self.y",
        "class M:\n    def prepare(self):\n        self.y = a * t\nm = M() --- m.prepare() --- m.y @ w * a",
    ),
    "inherited": (
        "self.twice",
        "class A:\n    def __init__(self, k):\n        self.twice = 2 * k\nclass B(A):\n    def __init__(self, k):\n        super().__init__(k + 1)\n    def __call__(self):\n        return self.twice\nb = B(a) --- b() * a * w.sum()",
    ),
    "named-tuple": (
        "a * 2",
        "class P(typing.NamedTuple):\n    x: float\n    y: float\np = P(1.0, a * 2) --- x, y = p\nx * y * a * w.sum()",
    ),
    "generator": (
        "ys",
        "def steps():\n    for x in t:\n        yield a * x\nys = np.array(list(steps())) --- ys @ w * a",
    ),
    "branch": ("k", "if t[0] > 0:\n    k = a * 2\nelse:\n    k = 1.0 --- k * a * w.sum()"),
    "try": ("k", "try:\n    k = a * 2\nexcept ValueError:\n    k = 1.0 --- k * a * w.sum()"),
    "function-defined-anew": (
        "y",
        "def f(x):\n    return a * x --- y = f(t) --- def f(x):\n    return x ** 2 --- f(y) @ w * a",
    ),
    "input-reassigned": ("y", "n = 2 --- y = (a * t) ** n --- n = 3 --- y @ w * a * n"),
    "input-deleted": ("y", "x = a * t\ny = np.sin(x)\ndel x --- y @ w * a"),
    "run-twice": ("u", "u = t.copy() --- u = u * a --- u = u * a --- u @ w"),
    "non-ascii": ("λ", "µ = 2; λ = a / µ  # décroissance --- λ * a * w.sum()"),
    "swap": ("q", "p, q = 1.0, a * 2 --- p, q = q, p --- p * q * a * w.sum()"),
    "break": ("y", "for i in range(5):\n    y = a * i\n    if i > 2:\n        break\n    y = 0.0 --- y * a * w.sum()"),
    "continue": (
        "y",
        "for i in range(5):\n    if i == 4:\n        y = a * i\n        continue\n    y = 0.0 --- y * a * w.sum()",
    ),
    "result-of-a-function-alone": (
        "found",
        "import scipy.optimize\nfound = scipy.optimize.minimize_scalar(lambda x: (x - a) ** 2 + a * a) --- found.fun * a * w.sum()",
    ),
    "column-set-as-an-attribute": (
        "df.y",
        "df = pd.DataFrame(np.ones((3, 2)), columns=['x', 'y']) --- df.y = df.x * a --- df['y'].sum() * a * w.sum()",
    ),
    "column-scaled-in-place": (
        "df['y']",
        "df = pd.DataFrame(np.ones((3, 2)), columns=['x', 'y']) --- df['y'] *= a --- df.y.sum() * a * w.sum()",
    ),
    "column-inserted": (
        "df.insert",
        "df = pd.DataFrame({'x': t}) --- df.insert(0, 'y', a * t) --- df.y.sum() * a * w.sum()",
    ),
    "column-renamed": (
        "df",
        "df = pd.DataFrame({'x': t, 'p': a * t}) --- df = df.rename(columns={'p': 'y'}) --- df.y.sum() * a * w.sum()",
    ),
    "column-by-a-pattern": (
        "df[f",
        "df = pd.DataFrame({'x': t}) --- for n in (1, 2):\n    df[f'y{n}'] = t * a ** n --- df['y2'].sum() * a * w.sum()",
    ),
    "column-of-rows": (
        "pd.DataFrame",
        "df = pd.DataFrame([{'x': x, 'y': a * x} for x in t]) --- df.y.sum() * a * w.sum()",
    ),
    "entry-by-a-pattern": ("c[f", "c, n = {'k1': 1.0}, 1\nc[f'k{n}'] = a * a --- c['k1'] * a * w.sum()"),
    "dicts-joined": ("a * a", "c = {'n': 2} | {'k': a * a} --- c['k'] * a * w.sum()"),
    "method-of-a-copy": (
        "y",
        "class M:\n    def f(self):\n        return a * a\nm = copy.deepcopy(M()) --- y = m.f() --- y * a * w.sum()",
    ),
    "operator": (
        "self.x",
        "class V:\n    def __init__(self, x):\n        self.x = x\n    def __mul__(self, n):\n        return V(self.x * n * a)\nv = V(1.0) * 2 --- v.x * a * w.sum()",
    ),
    "decorator": (
        "y",
        "def scaled(f):\n    return lambda x: a * f(x)\n@scaled\ndef f(x):\n    return x * 2\ny = f(1.0) --- y * a * w.sum()",
    ),
    "iterable": ("y", "class D:\n    def __iter__(self):\n        yield from a * t\ny = sum(D()) --- y * a * w.sum()"),
    "context": (
        "y",
        "class C:\n    def __enter__(self):\n        return a * a\n    def __exit__(self, *_):\n        pass\nwith C() as v:\n    y = v * 2 --- y * a * w.sum()",
    ),
    "memo": (
        "memo[n]",
        "memo = {}\ndef f(n):\n    if n not in memo:\n        memo[n] = a ** n\n    return memo[n]\nf(2) --- f(2) * a * w.sum()",
    ),
    "made-when-first-needed": (
        "self.k",
        "class M:\n    k = None\n    def get(self):\n        if self.k is None:\n            self.k = a ** 2\n        return self.k\nm = M()\nm.get() --- m.get() * a * w.sum()",
    ),
    "ufunc-out-by-place": ("np.multiply", "u = np.ones(4)\nnp.multiply(t, a, u) --- u.sum() * a * w.sum()"),
    "list-popped": ("a * a", "c = [1.0, a * a]\nc.pop(0)\ny = c[0] --- y * a * w.sum()"),
    "list-item-deleted": ("a * a", "c = [1.0, a * a]\ndel c[0]\ny = c[0] --- y * a * w.sum()"),
    "list-slice-assigned": ("a * a", "c = [0.0, 0.0]\nc[:] = [a * a, 1.0] --- c[0] * a * w.sum()"),
    "attribute-of-a-function": ("f.c", "def f():\n    return f.c\nf.c = a * a --- f() * a * w.sum()"),
    "root-of-a-function-alone": (
        "root",
        "import scipy.optimize\nroot = scipy.optimize.brentq(lambda x: x ** 3 - a, a=0, b=2, xtol=1e-14) --- np.exp(root) * a * w.sum()",
    ),
}

QUIET = {
    "views": "rows, flat, same = [w[:2], w[2:]], w.reshape(2, 2).T, np.asarray(w) --- rows[0] @ rows[1] * flat[0, 1] * same[3] * a",
    "views-in-a-comprehension": "halves = [w[i:i + 2] for i in (0, 2)] --- halves[0] @ halves[1] * a",
    "object-holds-the-array": "class M:\n    def __init__(self, v):\n        self.v, self.n, self.head = v, len(v), v[:2]\n    def __call__(self):\n        return self.v @ t / self.n + self.head.sum()\nm = M(w) --- m() * a",
    "closure-over-an-array": "def make(v):\n    tail = v[1:]\n    return lambda: tail @ v[:3]\nf = make(w) --- f() * a",
    "functions-read-globals": "def f(x):\n    return a * x @ w\ng = np.vectorize(lambda x: x * 2.0)\nh = functools.partial(f, t)\ny = f(t) --- f(g(t)) + h()",
    "shapes": "n, z, o = w.size, np.zeros(w.shape, w.dtype), np.full_like(w, 2.0)\nr = np.random.default_rng(0).normal(size=len(w))\nk = np.array([i for i, _ in enumerate(w)]) --- (w + z + o + r + k) @ w * a / n",
    "synthetic-number": "y = a * t --- a = 0.2 --- np.sum((a * w - y) ** 2)",
    "synthetic-array": "y = w * t --- w[:] = 1 --- np.sum((a * w - y) ** 2)",
    "synthetic-nudged": "y = w * t * a --- w += 0.1\na *= 2 --- np.sum((a * w - y) ** 2)",
    "start-from-the-truth": "truth = 0.5\ny = truth * t\na = truth --- np.sum((a * w - y) ** 2)",
    "training-loop": "y = w * t --- for _ in range(3):\n    guess = w * t\n    w -= 0.1 * (guess - y + 1) --- np.sum((a * w - y - guess) ** 2)",
    "training-function": "y = w * t\ndef step(v):\n    v -= 0.1\nfor _ in range(3):\n    step(w) --- np.sum((a * w - y) ** 2)",
    "only-printed": "k = a * 2 --- print(k)\nshown = k + 1\nw @ w * a",
    "only-a-title": "title = f'{a:.2f}' --- w @ w * a * len(title)",
    "overwritten": "k = a * 2 --- k = 3.0 --- w @ w * a * k",
    "buffer-cleared": "u = w * a --- u[:] = 1 --- u @ w * a",
    "buffer-refilled-by-the-cell": "u = w * a --- u[:] = w * 2\nu @ w * a",
    "list-cleared": "ys = [a * 2] --- ys.clear()\nys.append(1.0) --- ys[0] * a * w.sum()",
    "other-entry": "cfg = {'k': a * 2, 'n': 3.0} --- cfg['n'] * cfg.get('n') * a * w.sum()",
    "other-item": "pair = (a * 2, 3.0) --- pair[-1] * a * w.sum()",
    "other-result": "def f():\n    return a * 2, t ** 2\nk, squares = f() --- squares @ w * a",
    "other-attribute": "class M:\n    def __init__(self, k):\n        self.k, self.grid = k * 2, t\n    def area(self):\n        return self.grid.sum()\nm = M(a) --- m.area() * a * w.sum()",
    "other-column": "df = pd.DataFrame({'x': t, 'y': a * t}) --- good = df[df.x > 0].dropna() --- (good.x + df.loc[:, 'x'] + df[['x']].sum(axis=1)).to_numpy() @ w * a",
    "branch-not-taken": "prior, use_prior = a * 2, False\ndef f(mode='fit'):\n    return prior if mode == 'plot' else 1.0 --- (prior if use_prior else f()) * a * w.sum()",
    "local-of-the-same-name": "k = a * 2\ndef f(k):\n    return k * 2 --- f(3.0) * a * sum([k for k in w])",
    "stop-gradient": "k = diffmagic.stop_gradient(a * 2) --- k * a * w.sum()",
    "shown-method": "t.dot(w) --- t @ w * a",
    "number-added-to": "base = 1.0\ntotal = base\ntotal += a --- base * a * w.sum()",
    "recomputed-by-a-call": "def prepare():\n    global k\n    k = a * 2\nprepare() --- prepare()\nk * w.sum()",
    "cache-of-a-layer": "class L:\n    def __call__(self, x):\n        self.last = x * w\n        return self.last.sum()\nlayer = L()\nlayer(t) --- layer(t) * a",
    "column-beside-a-renamed-one": "df = pd.DataFrame({'x': t, 'p': a * t}).rename(columns={'p': 'y'}) --- df.x.sum() * a * w.sum()",
    "column-beside-an-inserted-one": "df = pd.DataFrame({'x': t}) --- df.insert(0, 'y', a * t) --- df.x.sum() * a * w.sum()",
    "column-beside-a-pattern": "df = pd.DataFrame({'x': t}) --- for n in (1, 2):\n    df[f'y{n}'] = t * a ** n --- df['x'].sum() * a * w.sum()",
    "other-column-of-rows": "df = pd.DataFrame([{'x': x, 'y': a * x} for x in t]) --- df.x.sum() * a * w.sum()",
    "method-of-a-column": "df = pd.DataFrame({'x': t}) --- df.x.clip(0, a)\nprint() --- df.x.sum() * a * w.sum()",
    "entry-beside-a-pattern": "c = {'x': t} --- for n in (1, 2):\n    c[f'y{n}'] = t * a ** n --- c['x'].sum() * a * w.sum()",
    "other-entry-of-a-copy": "c = copy.deepcopy({'n': 2.0, 'k': 1 / a}) --- c['n'] * a * w.sum()",
    "other-entry-of-joined-dicts": "c = {'n': 2.0, 'k': 1 / a} | {'m': 1} --- c['n'] * a * w.sum()",
    "grid-refilled-by-the-cell": "u = np.zeros((4, 2)) --- u[:, :] = a --- u[:, :] = a * a\nu.sum() * a * w.sum()",
    "wrapped-with-options": "f = np.vectorize(lambda x: x * a, otypes=[float]) --- f(t).sum() * a * w.sum()",
    "own-decorator": "def timed(f):\n    @functools.wraps(f)\n    def g(*args):\n        return f(*args)\n    return g\n@timed\ndef f(x):\n    return x * a, x\ny, z = f(2.0) --- f(z)[0] * a * w.sum()",
    "wrapped-and-passed-on": "f = np.vectorize(lambda x: x * a) --- sum(map(f, t)) * a * w.sum()",
}


def cells(text):
    return text.split(" --- ")
