"""Groups and windows: `groupby`, `resample`, `rolling`, `expanding` and `ewm`."""

from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas import holders
from diffmagic.adapters.pandas.calls import GROUP_RULES, TABLE_RULES, Call
from diffmagic.adapters.pandas.holders import WINDOWS, labelled, paired, same_labels, settled, shadow_of, steering
from diffmagic.adapters.pandas.numbering import (
    columns,
    entries,
    is_number,
    number,
    numbers_in,
    resolve,
    shadow_with,
    with_column,
)
from diffmagic.adapters.pandas.reductions import REDUCERS
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, is_live
from diffmagic.dispatch.effects import require

_TICKET = -(2.0**900)  # its multiples say which group each entry of a result came from
_MOST_ENTRIES = 50_000_000
_DECAYS = {
    "com": lambda com: com / (1 + com),
    "span": lambda span: 1 - 2 / (span + 1),
    "halflife": lambda halflife: 0.5 ** (1 / halflife),
    "alpha": lambda alpha: 1 - alpha,
}


@TABLE_RULES("groupby resample rolling expanding ewm")
def group(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
    value, shadow = call.value, shadow_of(table)
    decay = None
    if call.name == "ewm":
        kwargs = dict(zip(_DECAYS, args, strict=False)) | kwargs
        args = args[len(_DECAYS) :]
        decay = next((_DECAYS[name](kwargs.pop(name)) for name in _DECAYS if is_live(kwargs.get(name))), None)
    keys = [shadow[key] for key in compat.key_columns(value) if key in shadow]
    if is_live((args, kwargs)) or any(numbers_in(key).size for key in keys):
        raise Unsupported("the groups depend on traced values")
    if not same_labels(value.obj, shadow):
        raise Unsupported("sort the rows by time first")
    steering((args, kwargs))
    other = compat.over(value, shadow)
    vars(other)["traced_decay"] = decay
    return holders.hold(value, other)


@GROUP_RULES(
    """
    __getitem__ __iter__ asfreq bfill ewm expanding ffill first get_group head last nearest nth resample rolling shift
    tail
    """
)
def move(call: Call, grouped: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vars(shadow_of(grouped)).get("traced_decay") is not None:
        raise Unsupported("select the columns before calling ewm")
    return paired(call.value, call.on(shadow_of))


@GROUP_RULES("cumsum cumprod cummax cummin diff pct_change")
def within_groups(call: Call, grouped: Any, /, *args: Any, **kwargs: Any) -> Any:
    shadow = shadow_of(grouped).transform(
        lambda part: shadow_of(getattr(holders.realised(part), call.name)(*args, **kwargs))
    )
    return paired(call.value, shadow)


@GROUP_RULES(" ".join(REDUCERS))
def reduce(call: Call, grouped: Any, /, *args: Any, **options: Any) -> Any:
    if isinstance(plain(grouped), pd.api.typing.ExponentialMovingWindow):
        return _exponential_mean(call, grouped, *args, **options)
    how = "apply" if isinstance(plain(grouped), WINDOWS) else "agg"
    if args and call.name not in ("quantile", "std", "var", "sem"):
        raise Unsupported
    return reduce_groups(call.value, shadow_of(grouped), how, call.name, *args, **options)


def reduce_groups(value: Any, shadow: Any, how: str, name: str, /, *args: Any, **options: Any) -> Any:
    """Have pandas place a ticket for each of the shadow's groups; then reduce them all at once."""
    options.pop("numeric_only", None)
    partitioned = isinstance(shadow, pd.api.typing.SeriesGroupBy | pd.api.typing.DataFrameGroupBy)
    tickets, members, lengths = _by_labels(value, shadow, how) if partitioned else _one_by_one(shadow, how)
    tickets = tickets if value.ndim == 1 or tickets.columns.equals(value.columns) else tickets[value.columns]
    if not same_labels(tickets, value):
        raise Unsupported
    tickets, numbers = entries(tickets), entries(value).copy()
    ticketed = (tickets <= _TICKET) & np.isfinite(tickets) & ~np.isnan(numbers)
    if ticketed.any():
        results = _reduce_each(
            np.concatenate(members), np.array(lengths), lambda x, valid: REDUCERS[name](x, valid, *args, **options)
        )
        formula = results[(tickets[ticketed] / _TICKET).astype(np.intp) - 1]
        numbers[ticketed] = number(settled(formula, numbers[ticketed]), own=True)
    return paired(value, shadow_with(value, numbers, "fO"))


def _by_labels(value: Any, shadow: Any, how: str) -> tuple[Any, list[Any], list[int]]:
    """The tickets, the groups' entries and their lengths. Each row is in one group, and carries its ticket."""
    labels, table = shadow.ngroup().to_numpy(float), shadow.obj.copy()
    order = np.argsort(labels, kind="stable")
    members: list[Any] = []
    lengths: list[int] = []
    for i, column in enumerate(columns(shadow.obj)):
        found = entries(column)
        if (table.ndim == 1 or value.ndim == 1 or column.name in value.columns) and is_number(found).any():
            rows = order[np.isin(labels[order], labels[is_number(found) & (labels >= 0)])]
            counts = np.unique(labels[rows], return_counts=True)[1]
            tickets = np.full(len(found), np.nan)
            tickets[rows] = _TICKET * np.repeat(np.arange(len(counts)) + len(lengths) + 1, counts)
            table = with_column(table, i, tickets)
            members.append(found[rows])
            lengths += counts.tolist()
    return getattr(compat.over(shadow, table), how)("first"), members, lengths


def _one_by_one(shadow: Any, how: str) -> tuple[Any, list[Any], list[int]]:
    """The same for windows, which may overlap, so that pandas has to hand each over."""
    members: list[Any] = []
    size = 0

    def collect(part: Any) -> float:
        nonlocal size
        if part.ndim != 1:
            raise TypeError("one column at a time")
        found = entries(part)
        if not is_number(found).any():
            return np.nan
        size += found.size
        if size > _MOST_ENTRIES:
            raise Unsupported("its windows are too large")
        members.append(found)
        return _TICKET * len(members)

    tickets = shadow.apply(collect, raw=True) if how == "apply" else getattr(shadow, how)(collect)
    return tickets, members, list(map(len, members))


def _reduce_each(members: Any, lengths: Any, reducer: Any) -> Any:
    """Groups of about the same length are padded with NaN into the columns of one matrix."""
    classes = np.ceil(np.log2(lengths))
    results = []
    for size in np.unique(classes):
        own = lengths[classes == size]
        padded = np.full((len(own), own.max()), np.nan)
        padded[np.arange(padded.shape[1]) < own[:, None]] = members[np.repeat(classes == size, lengths)]
        results.append(reducer(resolve(padded.T), ~np.isnan(padded.T)))
    return np.concatenate(results)[np.argsort(np.argsort(classes, kind="stable"))]


def _exponential_mean(call: Call, window: Any) -> Any:
    real, shadow = plain(window), shadow_of(window)
    require(compat.EXPONENTIAL)
    com, selected, grouped = compat.exponential(shadow)
    if call.name != "mean" or real.times is not None or grouped:
        raise Unsupported
    decay = vars(shadow).get("traced_decay")
    decay = _DECAYS["com"](com) if decay is None else decay
    x = resolve(selected)
    valid = ~np.isnan(plain(x))
    started = np.logical_or.accumulate(valid)
    if np.any(started & ~valid) and (real.ignore_na or not real.adjust):
        raise Unsupported("there are missing values")
    weights = valid * (1.0 if real.adjust else np.where(np.cumsum(valid, 0) == 1, 1, 1 - decay))
    total = _discounted(np.where(valid, x, 0) * weights, decay)
    return labelled(call.value, total / np.where(started, _discounted(weights, decay), 1))


def _discounted(x: Any, decay: Any) -> Any:
    """y[i] = x[i] + decay * y[i - 1], by doubling."""
    reach = 1
    while reach < len(x):
        x = np.concatenate([x[:reach], x[reach:] + decay * x[:-reach]])
        reach, decay = 2 * reach, decay * decay
    return x
