"""`%%fit`: choosing an optimiser, running it, and saying how far its answer can be trusted."""

from diffmagic.fitting.job import Plan, run_fit

__all__ = ["Plan", "run_fit"]
