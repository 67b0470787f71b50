"""The magics' lines: paths and flags. Whatever is typed, the only failure is a usage error."""

import ast
import difflib
import keyword
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.paths import Path


class Flag(NamedTuple):
    """`read` turns the flag's word into its value, and raises ValueError with what was expected."""

    meaning: str
    placeholder: str = ""
    read: Callable[[str], Any] | None = None
    choices: tuple[str, ...] = ()


def _name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise ValueError("a variable name")
    return paths.identifier(text)


def _number(text: str, expected: str = "a number") -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise ValueError(expected)
    return value


def _positive(text: str) -> float:
    if not 0 < _number(text, "a positive number") < math.inf:
        raise ValueError("a positive number")
    return float(text)


def _whole(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        expected = f"a whole number of at least {least}"
        value = _number(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text, expected)
        if not (least <= value < 2**53 and value.is_integer()):
            raise ValueError(expected)
        return int(value)

    return read


def _expression(text: str) -> str:
    """Python's text for a value, without the quotes that keep its spaces together."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("a Python expression, with == for equality, and in quotes if it has spaces") from None
    return _expression(node.value) if isinstance(node, ast.Constant) and isinstance(node.value, str) else text.strip()


def _bounds(text: str) -> tuple[Path, float | str, float | str]:
    """An end that is not a plain number stays text, until the notebook's variables are at hand."""

    def end(word: str) -> float | str:
        try:
            return _number(word)
        except ValueError:
            return _expression(word)

    expected = "PATH=LOW:HIGH with LOW below HIGH, such as rate=0:1, rate=0: or rate=0:top"
    try:
        path, limits = _split(text[1:-1] if text[0] in "'\"" else text, "=")
        low, high = _split(limits, ":")
        ends = end(low or "-inf"), end(high or "inf")
    except ValueError:
        raise ValueError(expected) from None
    if not path or (isinstance(ends[0], float) and isinstance(ends[1], float) and ends[0] >= ends[1]):
        raise ValueError(expected)
    return paths.parse(path.strip()), *ends


def _assignment(text: str) -> tuple[list[Path], str]:
    """`PATH=VALUE` or `PATH,PATH=VALUE`, with the value as text."""
    names, *values = _split(text, "=")
    if len(values) != 1 or not names or not values[0]:
        raise ValueError("PATH=VALUE")
    return [paths.parse(name.strip()) for name in _split_commas(names.strip("() "))], values[0]


def _over(text: str) -> tuple[tuple[str, ...], str]:
    names, _, iterable = text.partition("=")
    if not iterable:
        raise ValueError("NAMES=ITERABLE, such as X,y=batches")
    return tuple(_name(name.strip()) for name in names.strip("() ").split(",")), iterable


def _choice(meaning: str, *choices: str) -> Flag:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return Flag(meaning, "|".join(choices), read, choices)


_SHARED = {
    "-o": Flag("bind the result to this name", "NAME", _name),
    "--function": Flag("also bind the cell as a CellFunction", "NAME", _name),
    "--quiet": Flag("show no table; warnings still show"),
    "--strict": Flag("make warnings errors"),
    "--plot": Flag("draw the result with Matplotlib"),
    "--device": _choice("run the cell there", "cpu", "gpu"),
    "--estimator": _choice("differentiate the expected or the smoothed loss", "exact", "score", "smooth", "jump"),
    "--samples": Flag("how many runs an estimate takes", "N", _whole(4)),
    "--seed": Flag("make an estimate repeatable", "N", _whole(0)),
    "--sigma": Flag("the width of the smoothing", "S", _positive),
    "--bounds": Flag("keep a parameter in a range; repeatable; an end may be empty", "PATH=LOW:HIGH", _bounds),
    "--upstream": Flag("run again the earlier statements that lead from the parameters to the cell"),
    "--constant": Flag("these values are data, though they came from a parameter", "PATH[,PATH...]", paths.parse),
    "--compile": Flag("replay a recording in later runs, without Python"),
    "--over": Flag("run once for each item, and sum", "NAMES=ITERABLE", _over),
    "--cluster": Flag("spread the items or samples over a Dask client", "CLIENT", str),
}
FLAGS = {
    "params": {
        "--add": Flag("add the paths to those declared"),
        "--remove": Flag("remove the paths from those declared"),
        "--clear": Flag("declare nothing"),
    },
    "grad": _SHARED
    | {
        "--jacobian": Flag("the result may be an array"),
        "--lines": Flag("show each line's value and the gradient that reaches it"),
        "--check": Flag("compare with finite differences of the untraced cell"),
    },
    "fit": _SHARED
    | {
        "--method": _choice("the optimiser; by default it suits the cell", "lbfgs", "adam", "lsq"),
        "--steps": Flag("the most steps to take", "N", _whole(1)),
        "--lr": Flag("Adam's learning rate", "X", _positive),
        "--maximize": Flag("look for the greatest value"),
        "--no-compile": Flag("never replay a recording"),
        "--errors": Flag("the cell is a negative log-likelihood: give standard errors"),
        "--noise": Flag("the residuals' known standard deviations, or their covariance matrix", "EXPR", _expression),
        "--robust": _choice("give large residuals less weight", "huber", "soft_l1", "cauchy"),
        "--subject-to": Flag("a constraint, with <=, >= or ==; repeatable", '"EXPR <= EXPR"', _expression),
        "--epochs": Flag("with --over: how many passes over the data", "N", _whole(1)),
        "--validate": Flag("a loss to take after each epoch, whose best parameters are kept", "EXPR", _expression),
    },
    "uncertainty": {name: _SHARED[name] for name in ("-o", "--quiet", "--strict", "--plot", "--upstream", "--constant")}
    | {
        "--from": Flag("take a fit's parameters, with their covariance", "FIT", _expression),
        "--correlation": Flag("the correlation of two inputs; repeatable", "A,B=R", _assignment),
        "--samples": Flag("check the linear answer with so many random runs", "N", _whole(4)),
        "--seed": Flag("make those runs repeatable", "N", _whole(0)),
    },
}
ERROR_BARS = " For the error bars of the data, use --noise."
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def _words(line: str) -> Iterator[tuple[str, int]]:
    """Each word and where it starts. Spaces inside brackets or quotes don't count, and `#` starts a comment."""
    start, quote, closers = None, "", list[str]()
    for i, char in enumerate(line + " "):
        if quote:
            quote = "" if char == quote and line[i - 1] != "\\" else quote
        elif not closers and (char.isspace() or char == "#"):
            if start is not None:
                yield line[start:i], start
            if char == "#":
                return
            start = None
            continue
        elif char in "'\"":
            quote = char
        elif char in _CLOSERS:
            closers.append(_CLOSERS[char])
        elif closers and char == closers[-1]:
            closers.pop()
        start = i if start is None else start
    if start is not None:
        yield line[start:], start


def _split(text: str, separator: str) -> list[str]:
    """At the separators that are outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text):
        depth += (token in _CLOSERS) - (token in _CLOSERS.values())
        if token == separator and depth <= 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return pieces


def _split_commas(word: str) -> list[str]:
    return [piece for piece in _split(word, ",") if piece]


class Arguments:
    """A parsed line. With `expression`, flags come first and the rest of the line is left as it is."""

    def __init__(self, magic: str, line: str, expression: bool = False) -> None:
        self.magic, self._flags = magic, FLAGS[magic]
        self._spelled = f"%{magic}" if expression or magic == "params" else f"%%{magic}"
        self.paths: list[Path] = []
        self.sigmas: list[tuple[Path, str]] = []  # the words PATH=SIGMA of %%uncertainty
        self.rest = ""
        self._values: dict[str, Any] = {}
        self.patterns: list[str] = []  # the words of %params with wildcards, such as '*.eps'
        words = list(_words(line))
        try:
            while words:
                word, start = words.pop(0)
                if word in ("-h", "--help"):
                    raise UsageError(usage(magic))
                if word == "-o" or re.match("--[a-zA-Z]", word) or (word[0] in "-–—" and not expression):
                    self._flag(word, words)
                elif expression:
                    if late := [word for word, _ in words if word in self._flags and word != "-o"]:
                        raise UsageError(f"Flags go before the expression: %{magic} {late[0]} EXPRESSION.")
                    self.rest = line[start:]
                    break
                elif magic == "uncertainty":
                    self._sigma(word, words)
                else:
                    for piece in _split_commas(word):
                        bare = piece[1:-1] if piece[0] == piece[-1] and piece[0] in "'\"" else piece
                        if magic == "params" and _is_pattern(bare):
                            self.patterns.append(bare)
                        else:
                            self.paths.append(paths.parse(piece))
        except DiffmagicError as error:
            raise UsageError(str(error)) from None

    def _sigma(self, word: str, words: list[tuple[str, int]]) -> None:
        while words and (word.endswith("=") or words[0][0].startswith(("=", "%"))):
            word += words.pop(0)[0]
        for piece in _split_commas(word):
            try:
                (path,), sigma = _assignment(piece)
            except ValueError:
                raise UsageError(f"Give inputs as PATH=SIGMA, such as V=0.01 or V=2%, not {piece[:40]!r}.") from None
            self.paths.append(path)
            self.sigmas.append((path, sigma))

    def _flag(self, word: str, words: list[tuple[str, int]]) -> None:
        name, equals, text = word.partition("=")
        name = name.rstrip(",")
        if name not in self._flags:
            close = difflib.get_close_matches("--" + name.lstrip("-–—"), self._flags, 1, 0.7)
            advice = f"Did you mean {close[0]}?" if close else f"The flags are {', '.join(self._flags)}."
            raise UsageError(f"{self._spelled} has no flag {name[:40]}. {advice}")
        flag = self._flags[name]
        if flag.read is None:
            if equals:
                raise UsageError(f"{name} takes no value.")
            self._values[name] = True
            return
        if not equals and words and not words[0][0].startswith("--"):
            text = words.pop(0)[0]
        while flag.read is _expression and words and _continues(text, words[0][0]):
            text += " " + words.pop(0)[0]
        while "=" in flag.placeholder and words and not words[0][0].startswith("--") and _unfinished(text, words[0][0]):
            text += words.pop(0)[0]  # spaces around its punctuation
        while name == "--bounds" and words and re.fullmatch(r"[^-].*=.*:.*", words[0][0]):
            text += "," + words.pop(0)[0]  # several after one flag
        while name == "--constant" and words and words[0][0][0] != "-" and (text[-1:] == "," or words[0][0][0] == ","):
            text += words.pop(0)[0]
        try:
            if not text:
                raise ValueError(flag.placeholder)
            if name in ("--bounds", "--constant"):
                self._values[name] = [*self._values.get(name, ()), *map(flag.read, _split_commas(text))]
            elif name in ("--subject-to", "--correlation"):
                self._values[name] = [*self._values.get(name, ()), flag.read(text.rstrip(","))]
            else:
                self._values[name] = flag.read(text.rstrip(","))
        except ValueError as error:
            advice = ERROR_BARS * ((self.magic, name) == ("fit", "--sigma"))
            raise UsageError(f"{name} needs {error}" + (f", not {text[:40]!r}." if text else ".") + advice) from None

    def __getitem__(self, flag: str) -> Any:
        return self._values.get(flag)

    def __setitem__(self, flag: str, value: Any) -> None:
        self._values[flag] = value

    def drop(self, flag: str) -> bool:
        """Go on without a flag, and say whether it was given."""
        return self._values.pop(flag, None) is not None


def _is_pattern(text: str) -> bool:
    """Whether it has a wildcard outside the quotes of a key."""
    return bool(re.search(r"[*?]", re.sub(r"""(['"]).*?\1""", "", text)))


def _unfinished(text: str, following: str) -> bool:
    return (
        text.endswith(("=", ","))
        or following.startswith(("=", ":"))
        or (text.endswith(":") and following[0] in "-.0123456789")
    )


def _continues(text: str, following: str) -> bool:
    """Whether an operator joins the next word to an expression that was typed without quotes."""
    operators = tuple("+-*/@<>=")
    return not re.match("--[a-zA-Z]|-o$", following) and (text.endswith(operators) or following.startswith(operators))


def usage(magic: str) -> str:
    lines = [f"{name} {flag.placeholder}".ljust(34) + flag.meaning for name, flag in FLAGS[magic].items()]
    return "\n".join(
        [f"The flags of {'%' * (1 + (magic != 'params'))}{magic} are:", *(f"    {line}" for line in lines)]
    )
