"""pandas: Series and DataFrames as data and as holders of traced values. pandas itself computes every result."""

from diffmagic import compat
from diffmagic.dispatch.registry import follows

if compat.TABLES.holds:
    from diffmagic.adapters.pandas import behaviour, groups, reductions  # noqa: F401
else:
    from diffmagic.adapters.pandas import unknown  # noqa: F401

follows("pandas.core.nanops")  # other packages call its reductions of plain arrays
