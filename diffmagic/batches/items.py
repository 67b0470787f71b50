"""What `--over` accepts, as a stream of items. Dask's collections go by block."""

import sys
from collections.abc import Iterator
from typing import Any

from diffmagic.model.findings import DiffmagicError


def _is_blocked(value: Any) -> bool:
    return "dask" in sys.modules and hasattr(type(value), "to_delayed")


def _blocks(collection: Any) -> list[Any]:
    if hasattr(collection, "chunks"):  # a batch is whole rows
        return list(collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1)).to_delayed().ravel())
    return list(collection.to_delayed())


def items_of(source: Any, names: tuple[str, ...], text: str) -> tuple[Iterator[Any], int | None]:
    """The items, and how many there are if that is known."""
    if _is_blocked(source):
        source = _blocks(source)
    elif isinstance(source, tuple | list) and len(source) == len(names) > 1 and all(map(_is_blocked, source)):
        rows = {each.chunks[0] if hasattr(each, "chunks") else each.npartitions for each in source}
        counts = {len(row) if type(row) is tuple else row for row in rows}
        if len(counts) > 1 or sum(type(row) is tuple for row in rows) > 1:
            raise DiffmagicError(f"The parts of {text} have different blocks of rows. Give them the same with rechunk.")
        source = list(zip(*map(_blocks, source), strict=True))
    try:
        return iter(source), len(source) if hasattr(source, "__len__") else None
    except TypeError:
        raise DiffmagicError(
            f"--over needs something to iterate over, but {text} is a {type(source).__name__}."
        ) from None


def fetched(item: Any) -> Any:
    """An item with any delayed objects and futures in it computed."""
    if isinstance(item, tuple | list) and "dask" in sys.modules and any(map(_is_lazy, item)):
        return tuple(map(fetched, item))
    if not _is_lazy(item):
        return item
    return item.compute() if hasattr(type(item), "compute") else item.result()


def _is_lazy(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("dask", "distributed")


def bindings(item: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if len(names) == 1:
        return {names[0]: item}
    try:
        return dict(zip(names, item, strict=True))
    except (TypeError, ValueError):
        raise DiffmagicError(
            f"Each item of --over must have {len(names)} parts, for {', '.join(names)}; one is a {type(item).__name__} "
            f"that doesn't. To pair two lists of batches, write --over {','.join(names)}=zip(first, second)."
        ) from None
