"""A sum of products, with a letter for each axis as in `einsum`: as a loop, by BLAS, or else by `einsum` itself."""

import functools
import math
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.memory import assign
from diffmagic.compiler.nodes import Letters
from diffmagic.compiler.places import ITEM_SIZES, Place, fresh
from diffmagic.compiler.statements import Statements, suits

_SMALL = 4096  # multiplications; beyond that BLAS may be worth its call
_MOST_REUSE = 4  # a larger product is a loop if it uses no entry more often than this
Axes = dict[Hashable, tuple[int, int]]  # the length and the stride of each that is longer than 1


def contract(to: Statements, out: Place, result: Letters, factors: Sequence[Place], terms: Sequence[Letters]) -> None:
    own, axes = _axes(out, result), list(map(_axes, factors, terms))
    sizes = {letter: n for each in (own, *axes) for letter, (n, _) in each.items()}
    volume, largest = math.prod(sizes.values()), max(math.prod(place.shape) for place in (out, *factors))
    if not volume:
        return to.copy(out, to.memory.constant(0.0))
    if suits("multiply", out.kind, factors) and (volume <= _SMALL or volume <= _MOST_REUSE * largest):
        if volume > _SMALL:  # in the order of the largest array in memory, as the loops around it will be
            lead = max([own, *axes], key=lambda each: math.prod(n for n, stride in each.values() if stride))
            sizes = dict(sorted(sizes.items(), key=lambda axis: -abs(lead.get(axis[0], (0, math.inf))[1])))
        spread = [_arranged(factor, each, sizes) for factor, each in zip(factors, axes, strict=True)]
        products = functools.reduce(functools.partial(to.computed, "multiply"), spread)
        out = _arranged(out, own, {letter: n for letter, n in sizes.items() if letter in own})
        summed = [axis for axis, letter in enumerate(sizes) if letter not in own]
        return to.total(out, products, summed) if summed else to.copy(out, products)
    if len(factors) == 2 and all(sum(letter in each for each in (own, *axes)) > 1 for letter in sizes):
        return _by_blas(to, [*factors, out], [*axes, own], sizes)
    names = dict(zip(sizes, string.ascii_letters, strict=False))
    *given, wanted = ("".join(map(names.__getitem__, each)) for each in (*axes, own))
    formula, costly = f"{','.join(given)}->{wanted}", len(factors) > 2 and volume > _SMALL
    places = [place.spread(place.shape) for place in (out, *factors)]
    return to.call(lambda out, *arrays: assign(out, np.einsum(formula, *arrays, optimize=costly)), *places)


def _axes(place: Place, term: Letters) -> Axes:
    return {letter: (n, stride) for letter, n, stride in zip(term, place.shape, place.strides, strict=True) if n != 1}


def _arranged(place: Place, axes: Axes, sizes: dict[Hashable, int]) -> Place:
    return place.at(0, tuple(sizes.values()), tuple([axes[letter][1] if letter in axes else 0 for letter in sizes]))


def _by_blas(to: Statements, places: list[Place], axes: list[Axes], sizes: dict[Hashable, int]) -> None:
    """`places` are the two factors and the result. One whose layout BLAS can't take goes through a copy."""
    a, b, out = axes
    batch, rows, columns = ([x for x in out if (x in a, x in b) == has] for has in ((1, 1), (1, 0), (0, 1)))
    inner, kind, stacks, after = [x for x in a if x not in out], places[2].kind, [], None
    for place, own, groups in zip(places, axes, [(rows, inner), (inner, columns), (rows, columns)], strict=True):
        found = _as_matrices(place, own, batch, groups) if place.kind == kind else None
        if found is None:
            order = {letter: sizes[letter] for letter in (*batch, *groups[0], *groups[1])}
            copy, original = fresh(tuple(order.values()), kind), _arranged(place, own, order)
            found = _as_matrices(copy, _axes(copy, tuple(order)), batch, groups)
            if own is out:
                after = original, copy
            else:
                to.copy(copy, original)
        stacks.append(found)
    to.call(_multiply, *stacks)  # type: ignore[arg-type]
    if after is not None:
        to.copy(*after)


def _as_matrices(place: Place, axes: Axes, batch: list[Hashable], groups: Any) -> Place | None:
    merged, size = [axes[letter] for letter in batch], ITEM_SIZES[place.kind]
    for group in groups:
        length, stride = 1, axes[group[-1]][1] if group else size
        for letter in reversed(group):
            if axes[letter][1] != length * stride or stride <= 0:
                return None
            length *= axes[letter][0]
        merged.append((length, stride))
    (m, across), (n, along) = merged[-2:]
    if m > 1 and n > 1 and not ((along == size and across >= n * size) or (across == size and along >= m * size)):
        return None
    return place.at(0, *zip(*merged, strict=True))


def _multiply(a: Any, b: Any, out: Any) -> None:
    np.matmul(a, b, out=out)
