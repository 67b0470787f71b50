"""Bottleneck's quick reductions, which astropy and xarray call wherever it is installed."""

from typing import Any

import bottleneck
import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, constant
from diffmagic.dispatch.registry import defines


def _like_numpys(name: str) -> None:
    @defines(getattr(bottleneck, name))
    def reduction(a: Any, axis: Any = None, ddof: Any = 0) -> Any:
        return getattr(np, name)(a, axis, **({"ddof": ddof} if ddof else {}))


for _name in ("median", "nanmax", "nanmean", "nanmedian", "nanmin", "nanstd", "nansum", "nanvar"):
    _like_numpys(_name)


@defines(bottleneck.push)
def push(a: Any, n: Any = None, axis: Any = -1) -> Any:
    """Pushing the entries' places tells where each result comes from."""
    a = asarray(a)
    places = np.where(np.isnan(plain(a)), np.nan, np.arange(a.size).reshape(a.shape))
    sources = bottleneck.push(places, constant(n), constant(axis))
    return np.where(np.isnan(sources), np.nan, np.ravel(a)[np.nan_to_num(sources).astype(int)])
