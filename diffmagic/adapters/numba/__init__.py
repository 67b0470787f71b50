"""Numba: the compiled function gives the value, and its Python source, which must agree, gives the gradient."""

from diffmagic.adapters.numba import calls, sources
from diffmagic.capture.code.compilers import FOLLOWERS, Follower

FOLLOWERS.append(Follower(calls.call, lambda function: sources.Reach(function).as_written(), sources.compiled_from))
