"""Lists the names, signatures and ufunc loops of the real CuPy, which are all that the stand-in allows.

To renew the list, install CuPy (no driver is needed) and run `python -m tests.gpu.snapshot`.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np

FILE = Path(__file__).parent / "standin" / "cupy" / "snapshot.json"
MODULES = ["cupy", "cupy.linalg", "cupy.fft", "cupy.lib.stride_tricks", "cupy.random", "cupyx", "cupyx.scipy.special"]
CLASSES = ["cupy.ndarray", "cupy.ufunc", "cupy.random.RandomState", "cupy.random.Generator"]


def parameters(function):
    """A parameter list, with `=_` for each default. Compiled functions have theirs in their docstring."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        match = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
        listed = match[1] if match else "*args, **kwargs"
        return re.sub(r"=[^,]+", "=_", re.sub(r"\w+ (?=\w)", "", listed))
    bare = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else 0) for p in found]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=_")


def describe(cupy, name, value):
    if isinstance(value, cupy.ufunc):
        loops = [loop for loop in value.types if set(loop) <= set("?ilqfdFD->")]
        return " ".join(["ufunc", value.name, *(loops or value.types)])
    if any(vars(module).get(name) is value for module in (np, np.linalg)):
        return "numpy"
    return f"({parameters(value)})" if inspect.isroutine(value) else "object"


def take():
    cupy = importlib.import_module("cupy")
    holders = {name: importlib.import_module(name) for name in MODULES}
    for name in CLASSES:
        module, _, cls = name.rpartition(".")
        holders[name] = getattr(holders[module], cls)
    snapshot = {"version": cupy.__version__}
    for title, holder in holders.items():
        members = {name: inspect.getattr_static(holder, name) for name in dir(holder) if name[0] != "_"}
        snapshot[title] = {
            name: describe(cupy, name, value)
            for name, value in members.items()
            if name != "annotations" and not issubclass(type(value), type(np))
        }
    return snapshot


if __name__ == "__main__":
    FILE.write_text(json.dumps(take(), indent=0) + "\n")
