"""pandas: Series and DataFrames as data and as holders of traced values. pandas itself computes every result."""

from diffmagic.adapters.pandas import (
    behaviour,  # noqa: F401
    groups,  # noqa: F401
    reductions,  # noqa: F401
)
