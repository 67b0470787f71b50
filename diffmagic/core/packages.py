"""Which installed code is followed, once a traced value enters it."""

import functools
import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import numpy as np

from diffmagic.core.positions import USER_FILES

# Libraries that show or log values. What they keep doesn't come back into a loss, except from a figure.
DISPLAYS = frozenset(
    """
    IPython altair bokeh ipykernel ipywidgets logging matplotlib mlflow mpl_toolkits plotly pprint pylab rich seaborn
    tabulate tensorboardX tqdm traceback wandb warnings
    """.split()  # noqa: SIM905
)
# Libraries that keep data in files.
STORES = frozenset("PIL h5netcdf h5py imageio netCDF4 openpyxl tables tifffile yaml zarr".split())  # noqa: SIM905
# These have rules, compute on arrays of their own, or ship work elsewhere.
_NEVER = (
    DISPLAYS
    | STORES
    | frozenset(
        """
    autograd cupy cupy_backends cupyx diffmagic llvmlite numba numpy pandas scipy
    flax jax jaxlib keras polars pyarrow tensorflow torch
    cloudpickle dask dill distributed mpi4py ray
    """.split()  # noqa: SIM905
    )
)
_FILES = ("astropy.io.fits",)  # it swaps the bytes of what it writes in place
PLAIN = object()  # as `state.package`: a package's code is running as written, since no traced value is near


class _Followed(dict[object, bool]):
    """Whether the module of this name is followed."""

    declared: tuple[str, ...] = ()  # parts of the packages that are otherwise never followed
    left_alone: tuple[str, ...] = _FILES

    def __missing__(self, name: object) -> bool:
        module = sys.modules.get(name) if type(name) is str else None
        file = getattr(module, "__dict__", {}).get("__file__")
        if type(name) is not str or module is None:
            return False
        package = name.partition(".")[0]
        usual = not (package in _NEVER or package in sys.stdlib_module_names)
        installed = isinstance(file, str) and not USER_FILES[file]
        self[name] = installed and (usual or _is_in(name, self.declared)) and not _is_in(name, self.left_alone)
        return self[name]

    def declare(self, modules: tuple[str, ...]) -> None:
        self.declared += modules
        self.clear()

    def leave_alone(self, modules: Iterable[str]) -> None:
        self.left_alone = (*modules, *_FILES)
        is_compiled.cache_clear()
        self.clear()


def _is_in(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


FOLLOWED = _Followed()


def is_followed(kind: type) -> bool:
    """Whether a class is one of a followed package."""
    return FOLLOWED[kind.__module__]


def _is_compiled(kind: type) -> bool:
    """Whether a class of a followed package, or a base of it, is written in a compiled language."""
    modules = (sys.modules[base.__module__] for base in kind.__mro__ if is_followed(base))
    return any(str(module.__file__).endswith(tuple(EXTENSION_SUFFIXES)) for module in modules)


is_compiled: Any = functools.lru_cache(1024)(_is_compiled)


def is_array_subclass(kind: type) -> bool:
    """Whether a class is an array with a followed package's behaviour, as a quantity or a masked array is."""
    return issubclass(kind, np.ndarray) and FOLLOWED[kind.__module__]
