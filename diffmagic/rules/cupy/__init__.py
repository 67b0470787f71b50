"""CuPy's entry points. Each leads to the rule of NumPy's or SciPy's function, which runs on the device unchanged."""

from diffmagic.rules.cupy import draws, functions, generators, kernels, transfers  # noqa: F401  (they register themselves)
