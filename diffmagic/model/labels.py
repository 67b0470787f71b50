"""Numbers with labels, a unit or a mask: how each type is taken apart and put together. In between, they are plain."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.model.findings import DiffmagicError


class Labels:
    """All of an object but its entries. This class stands for plain numbers, and a subclass for each other type.

    The entries may lie in a further such object, as when a DataArray holds a quantity. `inner` describes that.
    """

    unit: Any = None
    mask: Any = None  # of the entries that are no data
    inner: "Labels | None" = None

    def __init__(self, value: Any = None) -> None:
        if value is not None:
            self.inner = labels_of(self.content(value))
            self.unit, self.mask = self.inner.unit, self.inner.mask

    @staticmethod
    def content(value: Any) -> Any:
        """What an object keeps its entries in."""
        return value

    @staticmethod
    def obstacle(value: Any) -> str | None:
        """Why this object can't be a parameter, and what to do."""
        return None

    def around(self, content: Any) -> Any:
        """The opposite of `content`. Labels that don't suit the shape are left off."""
        return content

    def arranged(self, other: Any) -> Any:
        """The content of an object of this type, in this one's order and unit. ValueError if there is none."""
        return self.content(other)

    def entry(self, index: tuple[int, ...]) -> str:
        """The subscript by which a user would read one entry."""
        return f"[{', '.join(map(str, index))}]"

    def position(self, key: Any) -> Any:
        """The index of the entries that a subscript picks."""
        return key

    def _relabelled(self, change: Callable[["Labels"], "Labels"]) -> Any:
        if self.inner is None:
            return self
        other = copy.copy(self)
        other.inner = change(self.inner)
        other.unit = other.inner.unit
        return other

    def of_change(self) -> "Labels":
        """The labels of a difference, such as a standard error."""
        return self._relabelled(lambda inner: inner.of_change())

    def of_slope(self, result: "Labels | None") -> "Labels":
        """The labels of a derivative of `result`. If that is unknown, there is no unit."""
        return self._relabelled(lambda inner: inner.of_slope(result))

    def on(self, entries: Any) -> Any:
        return self.around(entries if self.inner is None else self.inner.on(entries))

    def aligned(self, other: Any) -> Any:
        """The entries of `other` in this one's order and unit. Plain numbers are taken to be so already."""
        kind = kind_of(other)
        if kind is type(self) and self.inner is not None:
            return self.inner.aligned(self.arranged(other))
        if kind is not None and self.inner is not None and type(self.inner) is not Labels:
            return self.inner.aligned(other)
        if kind is not None and (unit := units_of(other).unit) is not None:
            raise ValueError(f"the unit {unit}, unlike")
        return other if kind is Masked else entries_of(other)


class Table(Labels):
    """A Series or a DataFrame."""

    def __init__(self, value: Any) -> None:
        self.inner, self.axes, self.name = PLAIN, tuple(value.axes), value.name if value.ndim == 1 else None

    @staticmethod
    def content(value: Any) -> Any:
        return value.to_numpy()

    def around(self, content: Any) -> Any:
        import pandas as pd

        if np.shape(content) != tuple(map(len, self.axes)):
            return content
        if len(self.axes) == 1:
            return pd.Series(np.array(content), self.axes[0].view(), name=self.name, copy=False)
        return pd.DataFrame(np.array(content), self.axes[0].view(), self.axes[1].view(), copy=False)

    def arranged(self, other: Any) -> Any:
        if other.ndim != len(self.axes):
            raise ValueError(_OTHER_LABELS)
        content = other.to_numpy()
        for number, (own, given) in enumerate(zip(self.axes, other.axes, strict=True)):
            content = content.take(_order(own, given), number)
        return content

    def entry(self, index: tuple[int, ...]) -> str:
        keys = ", ".join(_spelled(axis[i]) for axis, i in zip(self.axes, index, strict=True))
        return f"{'.loc' * (len(index) > 1)}[{keys}]"

    def position(self, key: Any) -> Any:
        """A row of a Series, or a column of a DataFrame."""
        return (*[slice(None)] * (len(self.axes) - 1), self.axes[-1].get_loc(key))


class Dimensions(Labels):
    """A DataArray or a Variable of xarray."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.like = value.copy(deep=False, data=np.broadcast_to(0.0, value.shape))

    @staticmethod
    def content(value: Any) -> Any:
        return value.data

    @staticmethod
    def obstacle(value: Any) -> str | None:
        indexed = isinstance(getattr(value, "variable", value), sys.modules["xarray"].IndexVariable)
        return "it is an index. Copy its values into an array, and use that in the cell" if indexed else None

    @functools.cached_property
    def _indexes(self) -> dict[Any, Any]:
        return {dim: index for dim, index in getattr(self.like, "indexes", {}).items() if dim in self.like.dims}

    def around(self, content: Any) -> Any:
        return self.like.copy(deep=False, data=content) if np.shape(content) == self.like.shape else content

    def arranged(self, other: Any) -> Any:
        if not set(other.dims) <= set(self.like.dims):
            raise ValueError(_OTHER_LABELS)
        given = getattr(other, "indexes", {})
        order = {dim: _order(own, given[dim]) for dim, own in self._indexes.items() if dim in given}
        return getattr(other, "variable", other).isel(order).set_dims(dict(self.like.sizes)).data

    def entry(self, index: tuple[int, ...]) -> str:
        if len(self._indexes) < len(index):
            return super().entry(index)
        keys = (_spelled(self._indexes[dim][i]) for dim, i in zip(self.like.dims, index, strict=True))
        return f".loc[{', '.join(keys)}]"

    def of_slope(self, result: Labels | None) -> Labels:
        """Attributes, such as `units`, describe the parameter and not its gradient."""
        other: Dimensions = self._relabelled(lambda inner: inner.of_slope(result))
        other.like = self.like.copy(deep=False)
        other.like.attrs, other.like.encoding = {}, {}
        return other


class Masked(Labels):
    def __init__(self, value: Any) -> None:
        self.inner, self.mask = PLAIN, np.array(np.ma.getmask(value))

    @staticmethod
    def content(value: Any) -> Any:
        return np.ndarray.view(value, np.ndarray)

    def around(self, content: Any) -> Any:
        return np.ma.MaskedArray(content, np.broadcast_to(self.mask, np.shape(content)).copy())


class Quantity(Labels):
    """What the packages of units have in common."""

    def _step(self) -> Any:
        """The unit of a difference, or None if the package has none."""
        raise NotImplementedError

    def _in(self, unit: Any) -> Labels:
        assert self.inner is not None
        if unit is None:
            return self.inner
        other = copy.copy(self)
        other.unit = unit
        return other

    def of_change(self) -> Labels:
        return self._in(self._step())

    def of_slope(self, result: Labels | None) -> Labels:
        while result is not None and not isinstance(result, Quantity) and result.inner is not None:
            result = result.inner
        if result is None or (step := self._step()) is None:
            return self._in(None)
        if not isinstance(result, Quantity):
            return self._in(step**-1)
        rise = result._step() if type(result) is type(self) else None
        return self._in(None if rise is None else rise / step)


class Pint(Quantity):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.unit = value.units

    @staticmethod
    def content(value: Any) -> Any:
        return value.magnitude

    def around(self, content: Any) -> Any:
        return type(1 * self.unit**0)(content, self.unit)  # the class of the unit's own registry

    def arranged(self, other: Any) -> Any:
        try:
            return other.m_as(self.unit)
        except TypeError:
            raise ValueError(f"the unit {other.units}, which can't be converted to {self.unit}, for") from None

    def _step(self) -> Any:
        zero = self.around(0.0)
        try:
            step = (zero - zero).units  # for degC it is delta_degC
            return step if step.dimensionality == self.unit.dimensionality else None
        except (AttributeError, TypeError):  # a logarithmic unit
            return None


class Astropy(Quantity):
    def __init__(self, value: Any) -> None:
        self.inner, self.unit, self.like = PLAIN, value.unit, np.empty(0).view(type(value))
        self.like.__array_finalize__(value)

    content = staticmethod(Masked.content)

    @staticmethod
    def obstacle(value: Any) -> str | None:
        if isinstance(value, _class("astropy.constants", "Constant")):
            return "it is a constant that all of astropy shares. Declare a copy, such as 1.0 times it"
        return None

    def around(self, content: Any) -> Any:
        if self.like is None:
            return sys.modules["astropy.units"].Quantity(np.asarray(content), self.unit, None, copy=False)
        made = np.asarray(content).view(type(self.like))
        made.__array_finalize__(self.like)
        return made

    def arranged(self, other: Any) -> Any:
        try:
            return other.to_value(self.unit)
        except (TypeError, ValueError):
            raise ValueError(f"the unit {other.unit}, which can't be converted to {self.unit}, for") from None

    def _step(self) -> Any:
        return getattr(self.unit, "function_unit", self.unit)  # for mag(AB) it is mag

    def _in(self, unit: Any) -> Labels:
        """A difference of longitudes is no longitude."""
        other = super()._in(unit)
        if isinstance(other, Astropy):
            other.like = None
        return other


PLAIN = Labels()
_OTHER_LABELS = "other labels than"


def _class(module: str, name: str) -> Any:
    """A package's class, if the user has imported the package."""
    return getattr(sys.modules.get(module), name, ())


def kind_of(value: object) -> type[Labels] | None:
    """The description of an object's type, if it has one."""
    cls: Any = type(value)
    return _kind(cls)


@functools.lru_cache(1024)
def _kind(cls: type) -> type[Labels] | None:
    if cls in (_class("pandas", "Series"), _class("pandas", "DataFrame")):
        return Table
    if issubclass(cls, (_class("xarray", "DataArray"), _class("xarray", "Variable"))):
        return Dimensions
    if issubclass(cls, _class("pint", "Quantity")):
        return Pint
    if issubclass(cls, _class("astropy.units", "Quantity")):
        return None if issubclass(cls, _class("astropy.utils.masked", "Masked")) else Astropy
    return Masked if cls is _class("numpy.ma", "MaskedArray") else None


def is_table(value: object) -> bool:
    """Whether `value` is a plain Series or DataFrame."""
    return kind_of(value) is Table


def is_wrapper(value: object) -> bool:
    """Whether `value` puts labels on one array or number, which it holds as it is."""
    return kind_of(value) is not None and not is_table(value)


def is_dataset(value: object) -> bool:
    return issubclass(type(value), _class("xarray", "Dataset"))


def labels_of(value: Any) -> Labels:
    kind = kind_of(value)
    return PLAIN if kind is None else kind(value)


def layers(value: Any) -> list[Any]:
    """An object, what it holds, and so on down to the entries."""
    kind = kind_of(value)
    return [value] if kind is None else [value, *layers(kind.content(value))]


def entries_of(value: Any) -> Any:
    return layers(value)[-1]


def units_of(value: Any) -> Labels:
    """The labels of the quantity that `value` is or holds."""
    for layer in layers(value) if is_wrapper(value) else ():
        if issubclass(kind_of(layer) or Labels, Quantity):
            return labels_of(layer)
    return PLAIN


def _order(own: Any, given: Any) -> Any:
    """The place of each label of one pandas index in another."""
    if own.equals(given):
        return np.arange(len(own))
    if not (len(own) == len(given) and own.is_unique and given.is_unique and own.isin(given).all()):
        raise ValueError(_OTHER_LABELS)
    return given.get_indexer(own)


def _spelled(label: Any) -> str:
    if type(label) is tuple:
        return f"({', '.join(map(_spelled, label))})"
    label = label.item() if isinstance(label, np.generic) else label
    return repr(label if isinstance(label, str | int | float) else str(label))


def aligned(labels: Labels, given: Any, what: str, name: str) -> Any:
    """The entries of `given` in the order and the unit of `labels`. `what` and `name` say what the two belong to."""
    try:
        return labels.aligned(given)
    except ValueError as error:
        raise DiffmagicError(f"{what} has {error} {name}.") from None
