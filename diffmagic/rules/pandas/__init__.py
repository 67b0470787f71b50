"""pandas: Series and DataFrames as data and as holders of traced values. pandas itself computes every result."""

from diffmagic.rules.pandas import behaviour, groups, reductions  # noqa: F401
