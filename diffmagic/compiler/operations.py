"""The elementwise operations that kernels have, by NumPy's names. In a kernel every number is a double.

Each is a formula over a `Language`, so that the code for the host and for a GPU comes from one definition.
"""

from collections.abc import Callable
from typing import Any, Protocol


class Language(Protocol):
    """Writes a kernel's arithmetic. Its numbers and its conditions are opaque, and a float stands for a constant."""

    def binary(self, sign: str, a: Any, b: Any) -> Any:
        """One of + - * / between numbers."""

    def compare(self, sign: str, a: Any, b: Any) -> Any:
        """The condition that C writes with this sign."""

    def choose(self, condition: Any, a: Any, b: Any) -> Any: ...

    def call(self, name: str, *args: Any) -> Any:
        """A function of C's mathematical library."""

    def single(self, a: Any) -> Any:
        """A number rounded to float32."""


Formula = Callable[..., Any]


def _arithmetic(sign: str) -> Formula:
    return lambda to, a, b: to.binary(sign, a, b)


def _comparison(sign: str) -> Formula:
    return lambda to, a, b: to.choose(to.compare(sign, a, b), 1.0, 0.0)


def _library(name: str) -> Formula:
    return lambda to, *args: to.call(name, *args)


def _extreme(sign: str) -> Formula:
    """A NaN on either side wins."""
    return lambda to, a, b: to.choose(to.compare("!=", a, a), a, to.choose(to.compare(sign, a, b), a, b))


def _where(to: Language, condition: Any, a: Any, b: Any) -> Any:
    return to.choose(to.compare("!=", condition, 0.0), a, b)


def _sign(to: Language, a: Any) -> Any:
    return to.choose(to.compare(">", a, 0.0), 1.0, to.choose(to.compare("<", a, 0.0), -1.0, to.call("fabs", a)))


def _logaddexp(to: Language, a: Any, b: Any) -> Any:
    gap = to.choose(to.compare("==", a, b), 0.0, to.call("fabs", to.binary("-", a, b)))  # they may be infinite
    return to.binary("+", _extreme(">")(to, a, b), to.call("log1p", to.call("exp", to.binary("-", 0.0, gap))))


def _expit(to: Language, a: Any) -> Any:
    return to.binary("/", 1.0, to.binary("+", 1.0, to.call("exp", to.binary("-", 0.0, a))))


_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_ORDERS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
_SAME_IN_C = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot floor ceil fabs"
_IN_C = {name: name for name in _SAME_IN_C.split()} | {
    "absolute": "fabs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan": "atan",
    "arctan2": "atan2",
    "power": "pow",
}
# These give truth values, as 0 and 1.
TESTS: dict[str, Formula] = {name: _comparison(sign) for name, sign in _ORDERS.items()} | {
    "isnan": lambda to, a: _comparison("!=")(to, a, a),
    "isfinite": lambda to, a: _comparison("==")(to, to.binary("-", a, a), 0.0),
    "logical_not": lambda to, a: _comparison("==")(to, a, 0.0),
    "logical_and": lambda to, a, b: _where(to, a, _where(to, b, 1.0, 0.0), 0.0),
    "logical_or": lambda to, a, b: _where(to, a, 1.0, _where(to, b, 1.0, 0.0)),
}
# These do so if they are given truth values.
LOGIC: dict[str, Formula] = {
    "bitwise_and": _arithmetic("*"),
    "bitwise_or": lambda to, a, b: _where(to, a, a, b),
    "invert": lambda to, a: to.binary("-", 1.0, a),
    "copy": lambda to, a: a,
    "where": _where,
}
FORMULAS: dict[str, Formula] = {
    **{name: _arithmetic(sign) for name, sign in _SIGNS.items()},
    **{name: _library(spelled) for name, spelled in _IN_C.items()},
    **TESTS,
    **LOGIC,
    "negative": lambda to, a: to.binary("-", -0.0, a),
    "square": lambda to, a: to.binary("*", a, a),
    "reciprocal": lambda to, a: to.binary("/", 1.0, a),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "clip": lambda to, a, low, high: _extreme("<")(to, _extreme(">")(to, a, low), high),
    "sign": _sign,
    "logaddexp": _logaddexp,
    "expit": _expit,
    "log_expit": lambda to, a: to.binary("-", -0.0, _logaddexp(to, to.binary("-", 0.0, a), 0.0)),
    "positive": LOGIC["copy"],
    "conjugate": LOGIC["copy"],
    "single": lambda to, a: to.single(a),
}
COSTLY = frozenset(_IN_C) - {"absolute", "ceil", "fabs", "floor"} | {"expit", "log_expit", "logaddexp"}
READABLE, WRITABLE = "df?ilq", "df?"  # dtypes, by their characters
