"""How library functions are differentiated, one family a module.

A family is imported at the first run after the user has imported its library. A module whose name begins with an
underscore is a family's helper.
"""

import pkgutil
from types import ModuleType

from diffmagic.dispatch.registry import WAITING
from diffmagic.rules import numpy, scipy

_OTHERS = {
    "rules.python": "numpy",
    "rules.from_autograd": "numpy",
    "rules.bottleneck": "bottleneck",
    "rules.cupy": "cupy",
    "adapters.omitted": "numpy",
    "adapters.packages": "numpy",
    "adapters.numba": "numba",
    "adapters.pandas": "pandas",
    "adapters.polynomials": "numpy",
    "adapters.sparse.operations": "scipy.sparse",
}


def _families(package: ModuleType) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(package.__path__) if module.name[0] != "_"]


WAITING.update({f"{numpy.__name__}.{name}": "numpy" for name in _families(numpy)})
WAITING.update({f"diffmagic.{name}": library for name, library in _OTHERS.items()})
WAITING.update({f"{scipy.__name__}.{name}": f"scipy.{name.replace('_', '.')}" for name in _families(scipy)})
