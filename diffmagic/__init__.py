"""Gradients of ordinary NumPy code, with a reason for every one that is missing.

In Jupyter, `%load_ext diffmagic` gives the magics. The functions here work anywhere.
"""

from typing import Any

from diffmagic import display, rules  # noqa: F401  (they register themselves)
from diffmagic.api.annotations import blackbox, showgrad, stop_gradient
from diffmagic.api.function import CellFunction
from diffmagic.api.products import jvp, vjp
from diffmagic.api.transforms import grad, gradient, hessian, jacobian, value_and_grad
from diffmagic.fitting.function import fit
from diffmagic.model.findings import DiffmagicError, Finding, GradientWarning, MutationError
from diffmagic.model.results import Fit, Gradients

__all__ = [
    "CellFunction",
    "DiffmagicError",
    "Finding",
    "Fit",
    "GradientWarning",
    "Gradients",
    "MutationError",
    "blackbox",
    "fit",
    "grad",
    "gradient",
    "hessian",
    "jacobian",
    "jvp",
    "showgrad",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]

Fit.__module__ = __name__  # the name under which it is pickled


def load_ipython_extension(shell: Any) -> None:
    from diffmagic import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from diffmagic import magics

    magics.unload(shell)
