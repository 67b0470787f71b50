"""Each function that NumPy lets a library override has a rule, or a reason to have none."""

import importlib

import numpy as np
from numpy.testing import overrides

import diffmagic  # noqa: F401  (it announces the families of rules)
from diffmagic.dispatch.registry import RULES, load_families

# A function is listed only once its module has been imported.
for _module in ("fft", "linalg", "polynomial", "lib.recfunctions", "lib.stride_tricks", "strings", "char"):
    importlib.import_module(f"numpy.{_module}")

EXCLUDED_MODULES = {
    "numpy.lib.recfunctions": "record arrays aren't traced",
    "numpy.strings": "works on text",
    "numpy.char": "works on text",
    "numpy._core.strings": "works on text",
    "numpy._core.defchararray": "works on text",
}
EXCLUDED = {
    "makes text, or writes a file; numbers that are read back are reported": """
        array2string array_repr array_str save savetxt savez savez_compressed
    """,
    "makes a constant array, and is overridable only through `like=`": """
        empty eye frombuffer fromfile fromstring genfromtxt identity loadtxt ones tri zeros
    """,
    "works on dates": "busday_count busday_offset datetime_as_string is_busday isnat",
    "gives a plan or an index, not a number": "einsum_path in1d ix_",
    "is only called by a function of the same name that has a rule": "_ones_like clip",
}
EXCLUDED_NAMES = {name for names in EXCLUDED.values() for name in names.split()}
OVERRIDABLE = overrides.get_overridable_numpy_array_functions() | overrides.get_overridable_numpy_ufuncs()


def public(func):
    """Some functions are listed twice: as themselves, and as the dispatcher for their `like=` argument."""
    return func if isinstance(func, np.ufunc) or func.__module__ != "numpy" else getattr(np, func.__name__)


def is_covered(func):
    load_families()
    return public(func) in RULES


def is_excluded(func):
    if isinstance(func, np.ufunc) and not func.types:
        return True  # its only loops are for text
    return func.__name__ in EXCLUDED_NAMES or getattr(func, "__module__", None) in EXCLUDED_MODULES


def test_every_overridable_function_is_covered_or_excluded():
    assert len(OVERRIDABLE) > 350
    assert sorted(func.__name__ for func in OVERRIDABLE if not (is_covered(func) or is_excluded(func))) == []


def test_no_exclusion_is_out_of_date():
    assert {func.__name__ for func in OVERRIDABLE if is_covered(func)} & EXCLUDED_NAMES == {"clip"}
