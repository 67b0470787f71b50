"""Paths that carry their leaves' labels, and results that get those labels back."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.model.labels import PLAIN, Labels, labels_of


class Labelled(str):
    """The path of a leaf with labels. It carries them, so that all that is keyed by paths can put them back."""

    labels: Labels

    @classmethod
    def of(cls, path: str, value: Any) -> "Labelled":
        name = cls(path)
        name.labels = labels_of(value)
        return name


Relabel = Callable[[Labels], Labels]


def labels_at(name: str) -> Labels:
    return name.labels if isinstance(name, Labelled) else PLAIN


def labelled(name: str, value: Any, relabel: Relabel | None = None) -> Any:
    """Plain numbers with the labels of the leaf `name`, or those that `relabel` makes of them."""
    if not isinstance(name, Labelled) or not (type(value) is np.ndarray or isinstance(value, numbers.Number)):
        return value
    return (name.labels if relabel is None else relabel(name.labels)).on(value)


def as_change(labels: Labels) -> Labels:
    return labels.of_change()


def as_slope(result: Labels | None) -> Relabel:
    return functools.partial(_slope, result)


def _slope(result: Labels | None, labels: Labels) -> Labels:
    return labels.of_slope(result)
