"""The interpreter's operations. The elementwise ones go by NumPy's names, and the six common ones come first."""

from collections import namedtuple
from typing import Any

_NAMES = """
    copy add subtract multiply divide negative where sqrt square exp log sin cos tanh power absolute sign maximum
    minimum less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or log1p expm1 tan arctan arctan2
    sinh cosh floor
"""
CODES = {name: code for code, name in enumerate(_NAMES.split())}
MULTIPLY_ADD, GUARD = len(CODES), len(CODES) + 1
CODE: Any = namedtuple("CODE", list(CODES))(**CODES)  # Numba folds its fields
ARRAY = 64  # added to a code: the operands are two-dimensional and strided
LOGICAL = frozenset(["bitwise_and", "bitwise_or"])
# Those that mean the same for truth values as for 0 and 1.
ON_TRUTHS = LOGICAL | {"copy", "where", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
