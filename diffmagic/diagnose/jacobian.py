"""Jacobians: a backward sweep for each result, or forward sweeps when the parameters have fewer entries."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forward import Forward
from diffmagic.core.limits import LIMITS, budget
from diffmagic.core.tape import OPS, Step, current_tape
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.careful import finite, is_complex, weights
from diffmagic.diagnose.graph import Graph
from diffmagic.dispatch.bridge import boxes
from diffmagic.model.findings import DiffmagicError

_MOST_PASSES = 128
_CACHED = 2**16  # entries of a tangent


def jacobian(analysis: Analysis) -> dict[str, Any]:
    """For each leaf that has one, an array of the result's shape followed by the leaf's."""
    graph, shape = analysis.graph, np.shape(analysis.value)
    results = math.prod(shape)
    entries = sum(math.prod(leaf.like[0]) for leaf in graph.leaves.values())
    require_room(results, entries)
    if graph.result is None or not graph.result.live:
        return {}
    if results == 0:
        return {name: leaf.like[2].zeros(shape + leaf.like[0], leaf.like[1]) for name, leaf in graph.leaves.items()}
    if current_tape() is None and _has_few_columns(graph, results, entries):
        found = _by_columns(graph)
        if finite(list(found.values())):
            if analysis.marks or _may_tie(graph):  # only a backward sweep tells these
                analysis.pull(weights(graph.result.like[2].ones(shape, bool)).astype(graph.result.like[1]))
            if not analysis.spectra.mended:
                return found
        elif (careful := _by_careful_columns(analysis)) is not None:
            return careful
    rows = [analysis.pull(_unit(graph.result.like, index)) for index in np.ndindex(shape)]
    return {
        name: np.reshape(np.stack([row[name] for row in rows]), shape + graph.leaves[name].like[0]) for name in rows[0]
    }


def require_room(results: int, entries: int) -> None:
    if results * entries > LIMITS.jacobian:
        raise DiffmagicError(
            f"The Jacobian would have {results:,} × {entries:,} entries, more than the limit of {LIMITS.jacobian:,}. "
            "Sum the result, declare fewer parameters, or raise the limit with %config DiffMagics.max_jacobian = ..."
        )


def has_few_columns(shape: tuple[int, ...], leaves: Iterable[Step]) -> bool:
    """Whether a pass for each entry of the leaves is quicker than one for each entry of a result of this shape."""
    return math.prod(shape) > sum(math.prod(leaf.like[0]) for leaf in leaves)


def _has_few_columns(graph: Graph, results: int, entries: int) -> bool:
    """A forward sweep over short arrays takes many columns for the price of a few."""
    return entries < results or (results > max(4, entries / 4) and _directions_at_once(graph) > 32)


def _may_tie(graph: Graph) -> bool:
    codes = np.bincount(graph.tape.column("codes")[graph.start : graph.end], minlength=len(OPS))
    ops = [OPS[code] for code in np.flatnonzero(codes) if code] + [step.op for step in graph.tape.general()]
    return any(op.tie is not None for op in ops)


def _unit(like: Any, index: tuple[int, ...]) -> Any:
    seed = like[2].zeros(like[0], like[1])
    seed[index] = 1
    return seed


def _by_careful_columns(analysis: Analysis) -> dict[str, Any] | None:
    """Columns without the harmless NaNs. Rows that have a harmful one are then found by halving.

    Past a number of passes, the rows of a part that is still suspect all get that part's NaNs.
    """
    result: Any = analysis.graph.result
    shape, dtype, module = result.like
    columns = _by_columns(analysis.graph, True)
    rows = module.arange(math.prod(shape)).reshape(shape)
    parts, passes = deque([(0, rows.size)]), 0
    while parts:
        first, end = parts.popleft()
        seed = weights((rows >= first) & (rows < end)).astype(dtype)
        pulled, passes = analysis.pull(seed), passes + 1
        if analysis.spectra.mended:
            return None
        pulled = {name: _beside(g, columns[name]) for name, g in pulled.items()}
        for name, g in pulled.items():
            block, weighing = columns[name], device.module_of(columns[name]).asarray(device.to_host(seed))
            gap = abs(device.contract(weighing, block, len(shape)) - g)
            if np.any(gap > np.finfo(dtype).eps ** 0.5 * device.contract(weighing, abs(block), len(shape))):
                return None
        if finite(list(pulled.values())):
            continue
        if end - first > 1 and passes + len(parts) < _MOST_PASSES:
            parts += [(first, (first + end) // 2), ((first + end) // 2, end)]
            continue
        for name, g in pulled.items():
            part = columns[name].reshape(rows.size, *np.shape(g))[first:end]
            part[...] = np.where(np.isfinite(g), part, g)
    return columns


def _beside(g: Any, block: Any) -> Any:
    """A number's gradient is on the host, even if its column is on the device."""
    module = device.module_of(block)
    return g if device.module_of(g) is module else device.transfer(g, module)


def _by_columns(graph: Graph, only_finite: bool = False) -> dict[str, Any]:
    """By forward sweeps. A complex entry takes two directions."""
    result: Any = graph.result
    (shape, dtype, module), leaves = result.like, {name: graph.leaves[name] for name in graph.moving([result])}
    widths = [math.prod(leaf.like[0]) * (1 + (leaf.like[1].kind == "c")) for leaf in leaves.values()]
    ends = np.cumsum([0, *widths]).tolist()
    columns, group = module.zeros((ends[-1], *shape), dtype), _directions_at_once(graph)
    for first in range(0, ends[-1], group):
        count = min(group, ends[-1] - first)
        seeds = {
            leaf.index: _directions(leaf, first - start, count)
            for leaf, start, end in zip(leaves.values(), ends, ends[1:], strict=False)
            if start < first + count and first < end
        }
        with boxes():
            (found,) = Forward(graph.tape, count, graph.start, graph.end, only_finite).run(seeds, [result.index])
        if found is not None:
            columns[first : first + count] = found
    blocks = {}
    for (name, leaf), start, end in zip(leaves.items(), ends, ends[1:], strict=False):
        block = columns[start:end:2] - 1j * columns[start + 1 : end : 2] if is_complex(leaf) else columns[start:end]
        block = np.moveaxis(block, 0, -1).reshape(shape + leaf.like[0]).astype(leaf.like[1], copy=False)
        blocks[name] = block if leaf.like[2] is not np else device.to_host(block)
    return blocks


def _directions(leaf: Step, first: int, count: int) -> Any:
    """Some of the leaf's unit directions. Those out of its range are zero."""
    shape, dtype, module = leaf.like
    units = module.eye(count, math.prod(shape) * (1 + is_complex(leaf)), first, np.finfo(dtype).dtype)
    return (units[:, ::2] + 1j * units[:, 1::2] if is_complex(leaf) else units).reshape(count, *shape)


def _directions_at_once(graph: Graph) -> int:
    """As many as keep the tangents in the cache. A sweep with few also passes over more steps that they don't move.

    If each sweep has to compute the values again, it is as many as the budget has room for.
    """
    sizes = [math.prod(step.like[0]) for step in graph.tape.general() if step.like is not None] or [1]
    rows = graph.end - graph.start
    most = min(budget() // (128 * max(sizes) + 1), 512)
    return max(most if graph.tape.sealed else min(_CACHED * rows // (sum(sizes) + rows), most), 1)
