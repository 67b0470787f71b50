"""Paths such as `model.K[0]`: parsing them, and writing them as a user would."""

import ast
import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from diffmagic.model.findings import DiffmagicError


@dataclass(frozen=True)
class Attr:
    """The key of an attribute, as opposed to an item."""

    name: str


Key = Any
Path = tuple[Key, ...]  # a name, then keys


def parse(text: str) -> Path:
    """The name and the keys in `text`."""
    keys: list[Key] = []
    try:
        node = ast.parse(text.strip(), mode="eval").body
        while not isinstance(node, ast.Name):
            if isinstance(node, ast.Attribute):
                keys.append(Attr(node.attr))
            elif isinstance(node, ast.Subscript):
                keys.append(_literal(node.slice))
            else:
                raise ValueError
            node = node.value
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise DiffmagicError(
            f"{text[:80]!r} is not a path. Write a name with attributes and literal subscripts, "
            "such as W, model.K, p['w'] or bs[-1]."
        ) from None
    return (node.id, *reversed(keys))


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_literal(node.lower), _literal(node.upper), _literal(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_literal, node.elts))
    value = None if node is None else ast.literal_eval(node)
    if not isinstance(value, Hashable):
        raise ValueError
    return value


def spell(path: Path) -> str:
    """The text of a path."""
    return str(path[0]) + "".join(map(spell_key, path[1:]))


def spell_key(key: Key) -> str:
    return f".{key.name}" if isinstance(key, Attr) else f"[{_subscript(key)}]"


def _subscript(key: Key) -> str:
    if isinstance(key, slice):
        ends = [key.start, key.stop] + ([] if key.step is None else [key.step])
        return ":".join("" if end is None else str(end) for end in ends)
    if type(key) is tuple and len(key) > 1:
        return ", ".join(map(_subscript, key))
    return "..." if key is Ellipsis else repr(key.item() if hasattr(key, "dtype") else key)


def identifier(text: str) -> str:
    """`text` as Python would store it as a name."""
    return unicodedata.normalize("NFKC", text)
