"""NumPy's functions, one family a module."""
