"""`np.poly1d` and the classes of `np.polynomial`, with traced coefficients or called at traced points."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.core.adoption import Adapter, adapt, adopt
from diffmagic.core.nests import Counterpart, plain
from diffmagic.core.op import Unsupported, asarray, constant, decide
from diffmagic.dispatch.effects import any_active, is_marked, unfollowed
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import identify, implements
from diffmagic.model.findings import DiffmagicError
from diffmagic.rules.numpy.fft import resized
from diffmagic.rules.numpy.polynomials import BASES, POWERS, shortened, vector

_UNIT = np.array([-1.0, 1.0])


class Series(Counterpart):
    """`terms` has the lowest degree first. It keeps the zero coefficients that NumPy drops, since they may move."""

    __array_ufunc__ = None

    def __init__(self, model: Any, terms: Any, domain: Any = _UNIT, window: Any = _UNIT, shared: bool = False) -> None:
        """`model` has the exact values. `shared` terms are exact too, and are kept so that writes to them show."""
        self._kind, self._basis = type(model), BASES.get(type(model), POWERS)
        self._old = self._kind is np.poly1d
        self._symbol = model.variable if self._old else model.symbol
        exact = model.coef[::-1] if self._old else model.coef
        self._length, self._terms = len(exact), terms if shared else tie(terms, resized(exact, (len(terms),)))
        self._ends = [
            end if self._old else tie(asarray(end), getattr(model, name).copy())
            for name, end in (("domain", domain), ("window", window))
        ]

    def _plain(self) -> Any:
        terms = plain(self._terms)
        if self._old:
            return np.poly1d(terms[::-1].copy(), variable=self._symbol)
        return self._kind(terms[: self._length], *plain(self._ends), symbol=self._symbol)

    def _parts(self) -> Any:
        return self._terms, self._ends

    def _array(self) -> Any:
        return self.coef

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.coef, dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Series":
        domain, window = (end.copy() for end in self._ends)
        return Series(self._plain(), self._terms.copy(), domain, window, shared=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._plain(), name)
        if name in ("coef", "coeffs", "coefficients", "c"):
            return shortened(self._terms, len(found))[:: -1 if self._old else 1]
        if name in ("domain", "window"):
            return self._ends[name == "window"]
        if name in ("roots", "r"):
            return self._roots(found) if self._old else lambda: self._roots(found())
        if not callable(found) or name == "degree":
            return found
        return lambda *args, **kwargs: unfollowed(found, args, kwargs, holder=self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise DiffmagicError(f"`{name}` can't be set on a polynomial that depends on a parameter. Make a new one.")
        super().__setattr__(name, value)

    def _like(self, model: Any, terms: Any) -> "Series":
        return Series(model, terms, *self._ends)

    def _roots(self, value: Any) -> Any:
        if self._old:
            return POWERS.roots(self._terms, value)
        inner = self._basis.own("roots")(plain(self._terms))
        return tie(_mapped(self._basis.roots(self._terms, inner), *self._ends[::-1]), value)

    def _scale(self) -> Any:
        (low, high), (start, end) = self._ends
        return (end - start) / (high - low)

    def __call__(self, x: Any) -> Any:
        if isinstance(x, (Series, *_KINDS)):
            return unfollowed(self._plain(), (x,), {}, holder=self)
        value = self._plain()(plain(x))
        return tie(self._basis.val(_mapped(asarray(x), *self._ends), self._terms), value)

    def deriv(self, m: Any = 1) -> "Series":
        return self._like(self._plain().deriv(constant(m)), self._basis.der(self._terms, m, self._scale()))

    def integ(self, m: Any = 1, k: Any = None, lbnd: Any = None) -> "Series":
        settings = {name: plain(each) for name, each in (("k", k), ("lbnd", lbnd)) if each is not None}
        model, levels = self._plain().integ(constant(m), **settings), vector(0 if k is None else k)
        levels = np.repeat(levels, constant(m)) if self._old and len(levels) == 1 else levels
        start = 0 if lbnd is None else _mapped(lbnd, *self._ends)
        return self._like(model, self._basis.integ(self._terms, m, levels, start, 1 / self._scale()))

    def convert(self, domain: Any = None, kind: Any = None, window: Any = None) -> "Series":
        model = self._plain().convert(plain(domain), kind, plain(window))
        ends = [model.domain if domain is None else domain, model.window if window is None else window]
        zero, one = _mapped(_mapped(np.array([0.0, 1.0]), *ends[::-1]), *self._ends)
        line, powers = asarray([zero, one - zero]), self._basis.to_powers(self._terms)
        terms = functools.reduce(lambda total, c: POWERS.add(np.convolve(total, line), c), powers[-2::-1], powers[-1:])
        return Series(model, BASES[type(model)].from_powers(terms), *ends)

    def _combined(self, name: str, other: Any, reflected: bool) -> Any:
        sides = slice(None, None, -1 if reflected else 1)
        model = getattr(operator, name)(*(self._plain(), plain(other))[sides])
        if type(model) is np.ndarray:  # to one of NumPy's numbers on its left, a poly1d is an array
            return getattr(operator, name)(other, self.coef)
        if isinstance(other, (Series, *_KINDS)):
            theirs = series(other)._terms
        else:
            theirs = vector(other)[:: -1 if self._old else 1]
        return self._like(model, getattr(self._basis, name)(*(self._terms, theirs)[sides]))

    def __truediv__(self, other: Any) -> Any:
        if np.ndim(plain(other)):
            return unfollowed(operator.truediv, (self, other), {})
        return self._like(self._plain() / plain(other), self._terms / other)

    def __pow__(self, power: Any) -> "Series":
        return self._like(self._plain() ** constant(power), self._basis.pow(self._terms, power))

    def __neg__(self) -> "Series":
        return self._like(-self._plain(), -self._terms)

    def __getitem__(self, power: Any) -> Any:
        value = self._plain()[power]
        return tie(self._terms[power] if 0 <= power < len(self._terms) else None, value)

    def __setitem__(self, power: Any, value: Any) -> None:
        self._plain()[power] = plain(value)  # for its errors
        if power >= len(self._terms):
            self._terms = resized(self._terms, (power + 1,))
        self._terms[power] = value

    def __eq__(self, other: Any) -> Any:
        decide(self._terms)
        return self._plain() == plain(other)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.coef)

    def __len__(self) -> int:
        return len(self._plain())

    def __str__(self) -> str:
        return str(self._plain())

    def __repr__(self) -> str:
        return repr(self._plain())


for _name in ("add", "sub", "mul"):
    setattr(Series, f"__{_name}__", lambda self, other, name=_name: self._combined(name, other, False))
    setattr(Series, f"__r{_name}__", lambda self, other, name=_name: self._combined(name, other, True))


def _mapped(x: Any, domain: Any, window: Any) -> Any:
    if domain is window:
        return x
    scale = (window[1] - window[0]) / (domain[1] - domain[0])
    return x * scale + (window[0] - domain[0] * scale)


def series(model: Any) -> Series:
    """A library's polynomial as a `Series`. Its coefficients may be a parameter, or an alias of one."""
    if isinstance(model, Series):
        return model
    terms = adopt(model.coef)
    if type(model) is np.poly1d:
        return Series(np.poly1d(plain(terms), variable=model.variable), terms[::-1], shared=True)
    ends = model.domain, model.window
    return Series(type(model)(plain(terms), *ends, symbol=model.symbol), terms, *ends, shared=True)


@implements(np.poly1d)
def poly1d(c_or_r: Any, r: bool = False, variable: Any = None) -> Series:
    model = np.poly1d(plain(c_or_r), r, variable)
    if isinstance(c_or_r, Series):
        return Series(model, c_or_r._terms, shared=True)
    return Series(model, (np.poly(vector(c_or_r)) if r else vector(c_or_r))[::-1], shared=not r)


def _register(kind: Any) -> None:
    def ends(model: Any, domain: Any, window: Any) -> tuple[Any, Any]:
        return domain if np.size(plain(domain)) == 2 else model.domain, model.window if window is None else window

    @implements(kind)
    def construct(coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> Series:
        model = kind(*plain((coef, domain, window, symbol)))
        return Series(model, vector(coef), *ends(model, domain, window))

    @implements(kind.fit)
    def fit(x: Any, y: Any, deg: Any, domain: Any = None, *, w: Any = None, window: Any = None, **rest: Any) -> Any:
        x = asarray(x)
        if set(rest) - {"rcond", "full", "symbol"} or x.dtype.kind == "c":
            raise Unsupported
        value = kind.fit(*plain((x, y, deg, domain)), w=plain(w), window=plain(window), **constant(rest))
        model, details = value if rest.get("full") else (value, None)
        domain, window = ends(model, [np.min(x), np.max(x)] if domain is None else domain, window)
        domain, window = tie(asarray(domain), model.domain.copy()), asarray(window)
        terms, formulas = BASES[kind].fit(_mapped(x, domain, window), y, deg, rest.get("rcond"), True, w)
        fitted = Series(model, terms, domain, window)
        return fitted if details is None else (fitted, tie(formulas, details))

    @implements(kind.fromroots)
    def fromroots(roots: Any) -> Series:
        model = kind.fromroots(plain(roots))
        return Series(model, BASES[kind].fromroots(roots), model.domain, model.window)


for _kind in BASES:
    _register(_kind)

_KINDS = (np.poly1d, *BASES)
_METHODS = ("__call__", "deriv", "integ", "convert", "roots")
_ON_OBJECTS: dict[Any, Any] = {
    np.polyval: lambda p, x: p(x),
    np.polyder: lambda p, m=1: p.deriv(m),
    np.polyint: lambda p, m=1, k=None: p.integ(m, k),
    np.polyadd: lambda a1, a2: poly1d(a1) + a2,
    np.polysub: lambda a1, a2: poly1d(a1) - a2,
    np.polymul: lambda a1, a2: poly1d(a1) * a2,
}
_OPERATORS = (operator.add, operator.sub, operator.mul)


def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Send a call on polynomial objects to `Series`, if anything in it is traced."""
    key, receiver = identify(func)
    objects = [item for item in (receiver, *args) if type(item) in _KINDS]
    held = (args, kwargs, [adopt(item.coef) for item in objects])
    if not any_active(held) or any(map(is_marked, objects)):
        return NotImplemented
    if type(receiver) in _KINDS and key.__name__ in _METHODS:
        return getattr(series(receiver), key.__name__)(*args, **kwargs)
    if key in _OPERATORS or key in _ON_OBJECTS:
        args = tuple(series(arg) if type(arg) in _KINDS else arg for arg in args)
        found = [arg for arg in (args[:1] if key is np.polyval else args) if type(arg) is Series]
        if found and key in _OPERATORS:
            return key(*args)
        if found and all(each._old for each in found):
            return _ON_OBJECTS[key](*args, **kwargs)
    return NotImplemented


adapt((Series, *_KINDS), Adapter(_intercept))
