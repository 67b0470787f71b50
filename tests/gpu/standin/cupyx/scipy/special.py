"""Those of SciPy's special functions that CuPy has."""

import sys

import scipy.special
from cupy import _functions

_functions.populate(sys.modules[__name__], scipy.special, {}, {})
