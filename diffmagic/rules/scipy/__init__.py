"""Rules for SciPy: the module `a_b` here is the family for `scipy.a.b`."""
