"""Where to put checkpoints, so that going backward over some pieces computes few of them again.

With `s` checkpoints, and no piece passed more than `t` times, `comb(s + t, s)` pieces can be reversed (Griewank and
Walther, Algorithm 799: Revolve).
"""

import itertools
import math


def stride(pieces: int, spare: int) -> int:
    """How many of `pieces` to pass, from a checkpoint at their start, before taking one of `spare` further ones."""
    if spare < 1:
        return pieces - 1
    passes = next(t for t in itertools.count(1) if math.comb(spare + 1 + t, t) >= pieces)
    fewest = math.comb(spare + passes - 1, spare + 1) if passes > 1 else 1
    return min(max(pieces - math.comb(spare + passes, spare), fewest), pieces - 1)
