"""The labels of a parameter that is a pandas Series or DataFrame. In between, its entries are a plain array."""

import sys
from typing import Any

import numpy as np


def is_table(value: object) -> bool:
    """Whether `value` is a plain Series or DataFrame. This doesn't import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.Series, pandas.DataFrame)


class Labelled(str):
    """The path of such a leaf. It carries the labels, so that all that is keyed by paths can put them back."""

    axes: tuple[Any, ...]
    series_name: Any

    @classmethod
    def of(cls, path: str, table: Any) -> "Labelled":
        name = cls(path)
        name.axes, name.series_name = tuple(table.axes), table.name if table.ndim == 1 else None
        return name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def table(self, entries: Any) -> Any:
        import pandas as pd

        if len(self.axes) == 1:
            return pd.Series(np.array(entries), self.axes[0].view(), name=self.series_name, copy=False)
        return pd.DataFrame(np.array(entries), self.axes[0].view(), self.axes[1].view(), copy=False)

    def entry(self, index: tuple[int, ...]) -> str:
        """How a user would read one entry."""
        keys = ", ".join(_spelled(axis[i]) for axis, i in zip(self.axes, index, strict=True))
        return f"{self}{'.loc' * (len(index) > 1)}[{keys}]"

    def aligned(self, table: Any) -> Any:
        """The entries of a table with the same labels in any order, or None if it has others."""
        if table.shape != self.shape:
            return None
        entries = table.to_numpy()
        for number, (own, other) in enumerate(zip(self.axes, table.axes, strict=True)):
            if not own.equals(other):
                if not (own.is_unique and other.is_unique and own.isin(other).all()):
                    return None
                entries = entries.take(other.get_indexer(own), number)
        return entries


def _spelled(label: Any) -> str:
    if type(label) is tuple:
        return f"({', '.join(map(_spelled, label))})"
    label = label.item() if isinstance(label, np.generic) else label
    return repr(label if isinstance(label, str | int | float) else str(label))


def labelled(name: str, value: Any) -> Any:
    """`value` with the labels of the leaf `name`, if that has any and `value` has its shape."""
    return name.table(value) if isinstance(name, Labelled) and getattr(value, "shape", None) == name.shape else value
