"""What the numerical libraries' functions do besides computing.

A table holds packages, which stand for all that is in them, and qualified names. `scipy.stats.rvs` stands for each
function or method called `rvs` in that package. CuPy's functions go by the names of NumPy's and SciPy's.
"""

import functools
import sys
from typing import Any, NamedTuple

from diffmagic.core.forms import Function
from diffmagic.dispatch.registry import home, name_of, words

NUMERICAL = words("numpy scipy math cmath cupy cupyx")
_MIRRORS = {"cupy": "numpy", "cupyx.scipy": "scipy"}
_COMPUTING = words("numpy scipy math cmath")


def _table(packages: str = "", **members: str) -> frozenset[str]:
    return words(packages) | {f"{package}.{name}" for package, names in members.items() for name in names.split()}


# They draw numbers, or reach files, foreign memory or kernels.
_UNREPEATABLE = _table(
    """
    numpy.ctypeslib numpy.random scipy.datasets scipy.io cupy.cublas cupy.cuda cupy.cudnn cupy.cusolver cupy.cusparse
    cupy.cutensor
    """,
    numpy="from_dlpack frombuffer fromfile fromregex genfromtxt load loadtxt memmap open_memmap",
    scipy="check_random_state load_npz rand random random_array random_base2 rvs set_random_state",
    cupy="ElementwiseKernel RawKernel ReductionKernel",
)
# They change an argument, their own object or a setting.
_WRITING = _table(
    numpy="""
        __setattr__ __setitem__ __setstate__ byteswap nditer partition resize set set_default_printstyle set_fill_value
        set_printoptions setbufsize seterr seterrcall setfield setflags
    """,
    scipy="""
        __setattr__ __setitem__ __setstate__ resize set_backend set_bandwidth set_f_params set_global_backend
        set_initial_value set_integrator set_iprint set_jac_params set_job set_link_color_palette set_meta set_shape
        set_smoothing_factor set_solout set_workers set_yi setdefault setdiag seterr setup
    """,
)
_WRITING_KEYWORDS = words("""
    copy copy_data inplace out output overwrite overwrite_A overwrite_a overwrite_a_band overwrite_ab overwrite_b
    overwrite_c overwrite_data overwrite_input overwrite_qr overwrite_qru overwrite_qruv overwrite_x overwrite_y
""")
# They leave their arguments alone, but a second call would be noticed, or would mean nothing.
_ONCE = _table(
    "numpy.ma numpy.testing scipy.stats.resample",
    numpy="debug_print dump dumps info pprint printoptions save savetxt savez savez_compressed tofile",
    scipy="""
        bootstrap fast_forward integers kmeans kmeans2 monte_carlo_test permutation_test pprint qmc_quad reset sample
        save_npz
    """,
)
_DRAWING = _table("scipy.stats.resample", scipy="rvs sample", pandas="sample", sklearn="resample sample")


class Traits(NamedTuple):
    repeatable: bool  # it does the same each time that it is given the same values
    pure: bool  # it also neither changes its arguments nor keeps them
    once: bool  # it must not be called more often than the user calls it
    draws: bool  # its result is a random draw


_BY_ID: dict[int, tuple[Any, Traits]] = {}  # a numerical module's own functions, each kept beside its id


def traits(func: Function) -> Traits:
    known = _BY_ID.get(id(func))
    if known is not None:
        return known[1]
    module, name = home(func), name_of(func)
    found = _declared(module, name, type(func).__name__)
    found = found._replace(pure=False) if isinstance(func, type) else found
    if module.partition(".")[0] in NUMERICAL and getattr(sys.modules.get(module), "__dict__", {}).get(name) is func:
        _BY_ID[id(func)] = func, found
    return found


@functools.lru_cache(4096)
def _declared(module: str, *names: str) -> Traits:
    mirrored = [original + module.removeprefix(copy) for copy, original in _MIRRORS.items() if within(module, copy)]
    packages = {each.rsplit(".", i)[0] for each in (module, *mirrored) for i in range(each.count(".") + 1)}
    keys = packages | {f"{package}.{name}" for package in packages for name in names}
    repeatable = bool(keys & _COMPUTING) and not keys & _UNREPEATABLE
    return Traits(repeatable, repeatable and not keys & _WRITING, bool(keys & _ONCE), bool(keys & _DRAWING))


def within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def library(func: Any) -> str:
    return home(func).partition(".")[0]


def is_repeatable(func: Function) -> bool:
    return traits(func).repeatable


def is_pure(func: Function, kwargs: dict[str, Any]) -> bool:
    return traits(func).pure and _WRITING_KEYWORDS.isdisjoint(kwargs)
