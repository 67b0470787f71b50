"""Those of SciPy's special functions that CuPy has."""

import sys

import scipy.special
from cupy._functions import populate

populate(sys.modules[__name__], scipy.special, {}, {})
