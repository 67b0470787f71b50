"""How library functions are differentiated, one family a module.

A family is imported at the first run after the user has imported its library. A module whose name begins with an
underscore is a family's helper.
"""

import pkgutil

from diffmagic.core.registry import WAITING
from diffmagic.rules import scipy

_LIBRARIES = ("cupy", "pandas")


def _families(path: list[str]) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(path) if module.name[0] != "_"]


WAITING.update({f"{__name__}.{name}": name if name in _LIBRARIES else "numpy" for name in _families(__path__)})
WAITING.update({f"{scipy.__name__}.{name}": f"scipy.{name.replace('_', '.')}" for name in _families(scipy.__path__)})
