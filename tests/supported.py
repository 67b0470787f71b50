"""Writes docs/supported.md from the registry: python -m tests.supported"""

import importlib
import pathlib
import textwrap

import numpy as np
import scipy

import diffmagic  # noqa: F401  (it announces the families of rules)
from diffmagic.dispatch.registry import RULES, load_families

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "supported.md"
MODULES = """
    numpy numpy.linalg numpy.fft numpy.emath numpy.polynomial.polynomial numpy.polynomial.chebyshev math cmath
    statistics scipy.special scipy.stats scipy.linalg scipy.fft scipy.signal scipy.ndimage scipy.interpolate
    scipy.spatial scipy.spatial.distance scipy.integrate scipy.optimize scipy.sparse scipy.sparse.linalg
"""
VERSIONS = f"NumPy {np.__version__} and SciPy {scipy.__version__}"
HEAD = f"""\
# Supported functions

These have rules, or are known to be piecewise constant. Any other pure NumPy or SciPy call, and any argument that a
rule doesn't cover, gets finite differences with a `numeric` note. The lists come from the registry, with
{VERSIONS}.

There are rules as well for:

- the operators and methods of arrays, and the methods of ufuncs;
- draws from `np.random`, `Generator` and `random`;
- the other bases of `np.polynomial`, and polynomial objects;
- the densities, distribution functions, moments and `rvs` of the common distributions of `scipy.stats`, frozen or not;
- Bottleneck's reductions and `push`;
- sparse matrices, as constants or assembled from traced values;
- pandas Series and DataFrames: arithmetic, indexing, new columns, reductions, `groupby`, `rolling`, `merge`, `apply`.
  One of real numbers is a parameter if its own path is declared, and its results have its labels.

SciPy's own Python is followed, as [an installed package's](packages.md) is, for:

- `scipy.signal`: filter design, windows, conversions, frequency responses, `filtfilt`, `savgol_filter`, `detrend`,
  `hilbert`, resampling, spectra, and linear systems with `step`, `impulse` and `lsim`;
- `RBFInterpolator`;
- `Rotation`, `Slerp` and `RigidTransform`, from SciPy 1.17 on;
- the tests and summaries of `scipy.stats`, such as `f_oneway` and `wasserstein_distance`, and most of `mstats`.

[Solvers](solvers.md) has the details of roots, minima, ODEs and integrals.
"""


def page():
    modules = [np.emath if name == "numpy.emath" else importlib.import_module(name) for name in MODULES.split()]
    load_families()
    known = {id(func) for func in RULES if RULES[func].function}
    sections = [HEAD]
    for name, module in zip(MODULES.split(), modules, strict=True):
        found = sorted(key for key, value in vars(module).items() if key[0] != "_" and id(value) in known)
        sections.append(f"## {name}\n\n{textwrap.fill(', '.join(f'`{key}`' for key in found), 120)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
