"""The tangent of one step's result, from the tangents of its arguments.

Tangents have a leading axis, with one entry for each direction. An op needs no rule of its own for them: an elementwise
rule is its own transpose, and any other backward rule is transposed by a sweep over it.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.buffers import fit
from diffmagic.core.device import module_of
from diffmagic.core.forms import Kind, Like, Value, like
from diffmagic.core.graph import demote
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, moved, step_of
from diffmagic.core.tape import Step, Tape, current_tape, using
from diffmagic.model.findings import DiffmagicError

_HOLOMORPHIC = frozenset([np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, np.sqrt, np.exp, np.log])


def pushed(step: Step, tangents: Sequence[Value], count: int) -> Value:
    """`tangents` has None for an argument that doesn't move. A step with several results gives a tuple."""
    op, options, form = step.op, step.options or {}, step.like
    if form is None:
        return _transposed(step, tangents, count) if isinstance(step.out, tuple | list) else None
    if op.push is not None:
        return conformed(op.push(tangents, step.out, step.args, **options), form, count)
    if not (op.elementwise and op.joint is None and (op.forward in _HOLOMORPHIC or _is_real(form, tangents))):
        return _transposed(step, tangents, count)
    total = None
    for rule, tangent in zip(op.rules, tangents, strict=False):
        if tangent is not None and rule is not None:
            if missing := len(form[0]) + 1 - tangent.ndim:
                tangent = tangent[(slice(None),) + (None,) * missing]
            part = rule(tangent if form[2] is np else moved(tangent, form[2]), step.out, *step.args, **options)
            total = part if total is None else total if part is None else total + part
    return conformed(total, form, count)


def _is_real(form: Like, tangents: Sequence[Value]) -> bool:
    return form[1].kind == "f" and all(tangent is None or tangent.dtype.kind == "f" for tangent in tangents)


def conformed(tangent: Value, form: Like, count: int) -> Value:
    """With the shape, the dtype and the device that go with a value of this form."""
    if tangent is None:
        return None
    shape, dtype, module = form
    if tangent.dtype != dtype:
        tangent = (tangent if dtype.kind == "c" else np.real(tangent)).astype(dtype)
    if type(tangent) is not np.ndarray or module is not np:
        tangent = moved(tangent, module)
    return tangent if tangent.shape == (count, *shape) else np.broadcast_to(tangent, (count, *shape))


def _transposed(step: Step, tangents: Sequence[Value], count: int) -> Value:
    several = step.like is None
    forms = [like(plain(part)) for part in step.out] if several else [step.like]
    wanted = [k for k, tangent in enumerate(tangents) if tangent is not None]
    found = None
    with contextlib.suppress(DiffmagicError, TypeError):
        found = _by_sweeps(step, forms, wanted, tangents, count)
    if found is None:
        found = [form and _by_entries(step, forms, i, wanted, tangents) for i, form in enumerate(forms)]
    found = [form and conformed(tangent, form, count) for tangent, form in zip(found, forms, strict=True)]
    return tuple(found) if several else found[0]


def _adjoints(step: Step, seeds: list[Value], wanted: list[int], tangents: Sequence[Value]) -> list[tuple[int, Value]]:
    parts = step.op.pull(tuple(seeds) if step.like is None else seeds[0], step.out, step.args, wanted, step.options)
    return [
        (k, fit(part, (tangents[k].shape[1:], tangents[k].dtype, np), step))
        for k, part in zip(wanted, parts, strict=True)
        if part is not None
    ]


def _by_sweeps(step: Step, forms: list[Any], wanted: list[int], tangents: Sequence[Value], count: int) -> Any:
    """A rule is linear in its seed, so a backward sweep over it is its transpose. None if it can't be followed."""
    outer = current_tape()
    tape = outer or Tape()
    start, events = tape.size, len(tape.events)
    try:
        with using(tape), tape.held():
            seeds = [argument("seed", form[2].ones(*form[:2])[()]) if form else (None, None) for form in forms]
            parts = _adjoints(step, [seed for _, seed in seeds], wanted, tangents)
            ends = [(k, end) for k, part in parts if (end := step_of(part)) is not None and end.live]
            cuts = tape.events[events:] + tape.flat(start, tape.size) if outer is None else tape.events[events:]
            if any(_is_cut(cut, outer is None) for cut in cuts):
                return None
            with using(outer):
                runs = [Backward(tape, start).run([(end, tangents[k][d]) for k, end in ends]) for d in range(count)]
        return [np.stack([run[leaf] for run in runs]) if leaf in runs[0] else None for leaf, _ in seeds]
    finally:
        if outer is None:
            tape.release()
        else:
            demote(tape, start)


def _is_cut(step: Step, only_seeds_move: bool) -> bool:
    kinds = (Kind.ESCAPE, Kind.FLAT, Kind.STOP) if only_seeds_move else (Kind.ESCAPE,)
    return step.op.kind in kinds and any(parent is not None and parent.live for parent in step.parents)


def _by_entries(step: Step, forms: list[Any], which: int, wanted: list[int], tangents: Sequence[Value]) -> Value:
    """One result's tangent, by running the rule for each of its entries."""
    (shape, dtype, module), count, columns = forms[which], len(tangents[wanted[0]]), []
    for index in np.ndindex(shape):
        column = np.zeros(count)
        for unit in (1, 1j) if dtype.kind == "c" else (1,):
            seed = module.zeros(shape, dtype)
            seed[index] = unit
            seeds = [seed[()] if i == which else None for i in range(len(forms))]
            for k, part in _adjoints(step, seeds, wanted, tangents):
                products = np.reshape(moved(tangents[k], module_of(part)) * part, (count, -1))
                column = column + moved(np.sum(np.real(products), 1), np) / unit
        columns.append(column)
    return np.reshape(np.transpose(asarray(columns)), (count, *shape))
