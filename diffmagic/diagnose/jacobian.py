"""Jacobians: a pass for each result, or for each parameter entry when those are fewer."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Kind
from diffmagic.core.leaves import argument
from diffmagic.core.limits import LIMITS
from diffmagic.core.op import step_of
from diffmagic.core.tape import Step, Tape, current_tape, using
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.careful import Finite, finite, weights
from diffmagic.dispatch.bridge import boxes
from diffmagic.model.findings import DiffmagicError

_MOST_PASSES = 128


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
    if current_tape() is None and has_few_columns(shape, graph.leaves.values()):
        found = _by_columns(analysis, Backward, lambda seeds: Backward(graph.tape, graph.start, graph.end))
        if found is not None and not finite(list(found.values())):
            found = _by_careful_columns(analysis)
        if found is not None:
            return found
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
    return math.prod(shape) > 2 * sum(math.prod(leaf.like[0]) for leaf in leaves) + 4


def _unit(like: Any, index: tuple[int, ...], value: complex = 1) -> Any:
    seed = like[2].zeros(like[0], like[1])
    seed[index] = value
    return seed


def _by_careful_columns(analysis: Analysis) -> dict[str, Any] | None:
    """Columns without the harmless NaNs. Rows that have a harmful one are then found by halving.

    Past a number of passes, the rows of a part that is still suspect all get that part's NaNs.
    """
    result: Any = analysis.graph.result
    shape, dtype, module = result.like
    columns = _by_columns(analysis, Finite, analysis.careful)
    if columns is None:
        return None
    rows = module.arange(math.prod(shape)).reshape(shape)
    parts, passes = deque([(0, rows.size)]), 0
    while parts:
        first, end = parts.popleft()
        seed = weights((rows >= first) & (rows < end)).astype(dtype)
        pulled, passes = analysis.pull(seed), passes + 1
        for name, g in pulled.items():
            block, weighing = columns[name], device.module_of(columns[name]).asarray(device.to_host(seed))
            gap = abs(np.tensordot(weighing, block, len(shape)) - g)
            if np.any(gap > np.finfo(dtype).eps ** 0.5 * np.tensordot(weighing, abs(block), len(shape))):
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


def _by_columns(analysis: Analysis, over: type[Backward], back: Callable[[Any], Backward]) -> dict[str, Any] | None:
    """The backward pass is linear in its seed, so going back over a recording of it gives one column a pass.

    `back` makes the pass to record, and `over` goes over the recording. Returns None if a rule can't be recorded.
    """
    graph, linear = analysis.graph, Tape()
    result: Any = graph.result
    try:
        with using(linear), boxes():
            source, seed = argument("seed", result.like[2].ones(result.like[0], result.like[1]))
            found = back([(result, seed)]).run([(result, seed)])
            outputs: dict[str, Any] = {
                name: (leaf, step_of(found[leaf])) for name, leaf in graph.leaves.items() if leaf in found
            }
        linear.finish()
        cuts = (step for step in (*linear.events, *linear.flat(0, linear.size)) if step.op.kind is not Kind.SMOOTH)
        if any(step != source and any(p and p.live for p in step.parents) for step in cuts):
            return None
        columns = {}
        for name, (leaf, output) in outputs.items():
            shape, dtype, module = leaf.like
            block = device.module_of(seed).zeros(result.like[0] + shape, dtype)
            for index in np.ndindex(shape) if output is not None and output.live else ():
                for unit in (1, -1j) if dtype.kind == "c" else (1,):
                    column = over(linear).run([(output, _unit(output.like, index, unit))]).get(source)
                    if column is not None:
                        block[(..., *index)] += column * (1 if unit == 1 else 1j)
            columns[name] = block if module is not np else device.to_host(block)
        return columns
    except (DiffmagicError, TypeError):
        return None
    finally:
        linear.release()
