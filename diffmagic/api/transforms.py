"""Differentiating Python functions, with or without IPython."""

import contextlib
import copy
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.tracer import Box

from diffmagic.capture.code import hooks
from diffmagic.capture.code.relevance import is_idle
from diffmagic.capture.programs import Cell, Thunk
from diffmagic.capture.state.parameters import Parameters, number_kind
from diffmagic.compiler.replayed import Replayed, require_numba
from diffmagic.core.forms import Kind, like
from diffmagic.core.graph import demote
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, fresh, step_of
from diffmagic.core.positions import PACKAGE
from diffmagic.core.tape import Step, Tape, current_tape, open_tape
from diffmagic.core.values import is_active, is_traced
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.jacobian import require_room
from diffmagic.dispatch.whole import refuse
from diffmagic.model.findings import ABSENCES, DiffmagicError, Finding, MutationError, merged, warn
from diffmagic.model.results import Gradients
from diffmagic.run.evaluate import as_result, finished, gradients_of, is_spare, pull_all, require_scalar, traced_run
from diffmagic.run.recording import recording, turn

Function = Callable[..., Any]
ArgNum = int | Sequence[int]


def grad(f: Function, argnum: ArgNum = 0, compile: bool = False) -> Function:
    """The function that gives the gradient of `f` with respect to one positional argument, or a tuple of them.

    The gradient has the argument's structure. One that is missing is zeros, and comes with a `GradientWarning`.
    With `compile`, later calls replay a recording of `f`, and so don't have its side effects.
    """
    both = value_and_grad(f, argnum, compile)
    return _transformed(f, lambda args, kwargs: both(*args, **kwargs)[1])


def value_and_grad(f: Function, argnum: ArgNum = 0, compile: bool = False) -> Function:
    """Like `grad`, but the function gives the value of `f` as well."""
    return _transformed(f, _Compiled(f, argnum) if compile else functools.partial(_differentiate, f, argnum))


def jacobian(f: Function, argnum: ArgNum = 0, compile: bool = False) -> Function:
    """The function that gives the Jacobian of `f`: the result's shape, followed by the argument's.

    With `compile`, a result that is a number or an array is replayed.
    """
    both = _Compiled(f, argnum, True) if compile else functools.partial(_differentiate, f, argnum, as_jacobian=True)
    return _transformed(f, lambda args, kwargs: both(args, kwargs)[1])


def hessian(f: Function, argnum: ArgNum = 0, compile: bool = False) -> Function:
    """The function that gives the second derivatives of `f`. They are not replayed, whatever `compile` is."""

    def first(*args: Any, **kwargs: Any) -> Any:
        return _differentiate(f, argnum, args, kwargs, as_jacobian=True, kinks=True)[1]

    # A gradient that is constant is no fault: the first pass has reported what is.
    return _transformed(f, lambda args, kwargs: _differentiate(first, argnum, args, kwargs, True, ABSENCES)[1])


def gradient(thunk: Callable[[], Any], params: Any) -> Gradients:
    """The gradients of `thunk()` for the arrays in `params`, however `thunk` reaches them.

    `params` is an array or a container of them. The keys of a dict become the paths of the result.
    """
    named = isinstance(params, dict) and all(isinstance(key, str) and key.isidentifier() for key in params)
    namespace = params if named else {"params": params}
    with traced_run(Thunk(thunk), Parameters(namespace, [(name,) for name in namespace])) as run:
        gradients = gradients_of(run)
    gradients._details.tree.value = params if named else None
    warn(gradients.findings)
    return gradients


def _transformed(f: Function, compute: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> Function:
    if not callable(f):
        raise TypeError(f"expected a function to differentiate, not a {type(f).__name__}")

    def transformed(*args: Any, **kwargs: Any) -> Any:
        return compute(args, kwargs)

    transformed.__name__ = f"derivative_of_{getattr(f, '__name__', 'function')}"
    with contextlib.suppress(TypeError, ValueError):
        transformed.__signature__ = inspect.signature(f)  # type: ignore[attr-defined]
    return transformed


def _differentiate(
    f: Function,
    argnum: ArgNum,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    as_jacobian: bool = False,
    unreported: tuple[str, ...] = (),
    kinks: bool = False,
) -> tuple[Any, Any]:
    numbers = [argnum] if isinstance(argnum, int) else list(argnum)
    names = _argument_names(f, numbers, args)
    inputs = Parameters(
        {name: args[n] for name, n in zip(names, numbers, strict=True)}, [(n,) for n in names], separate=True
    )
    nested = current_tape() is not None
    if nested and open_tape().policy.compiling:
        raise refuse("a gradient inside the cell can't be recorded")
    with contextlib.ExitStack() as stack:
        stack.enter_context(turn())
        with (
            contextlib.nullcontext((open_tape(), open_tape().workspace.capture))
            if nested
            else recording(sys._getframe()) as opened
        ):
            tape, swap = opened
            if not nested:
                stack.callback(tape.release)
            start = tape.size
            made = {leaf.name: argument(leaf.name, leaf.value) for leaf in inputs.leaves}
            given = list(args)
            for name, n in zip(names, numbers, strict=True):
                given[n] = inputs.tree.children[name].build(lambda path: made[path][1], keep=True)
            given, kwargs = swap.reach(given), swap.reach(dict(kwargs))
            try:
                result = interruptibly(functools.partial(hooks.call(swap.reach(f)), *given, **kwargs))
                hooks.caught()
            except MutationError as error:
                if nested and set(error.finding.params) <= set(made):
                    tape.workspace.refusal = (
                        None  # it would be raised without the outer gradient too, so that may catch it
                    )
                raise
            outputs = _outputs(result, as_jacobian)
            steps = [(as_result(leaf.value), leaf.name) for leaf in outputs.leaves]
            results = {name: (plain(value), step_of(value)) for value, name in steps}
        leaves = {name: step for name, (step, _) in made.items()}
        found, findings = _pull(tape, start, inputs, leaves, results, as_jacobian)
        if nested:
            demote(tape, start)
    warn([x for x in findings if x.kind not in unreported], kinks)

    def arranged(output: str) -> Any:
        parts = tuple(inputs.tree.children[name].build(found[output].get) for name in names)
        return parts[0] if isinstance(argnum, int) else parts

    return result if nested else plain(result), outputs.tree.children["result"].build(arranged)


class _Compiled:
    """A call as a one-line cell, whose parameters are copies of the arguments."""

    def __init__(self, f: Function, argnum: ArgNum, as_jacobian: bool = False) -> None:
        self.f, self.argnum, self.as_jacobian = f, argnum, as_jacobian
        self.several = False  # the result has turned out to be a container
        self.objectives: dict[tuple[str, ...], Replayed] = {}
        require_numba()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if current_tape() is None and not self.several:  # inside another gradient, the steps belong on its tape
            try:
                return self._replayed(args, kwargs)
            except _Several:
                self.several = True
        return _differentiate(self.f, self.argnum, args, kwargs, self.as_jacobian)

    def _replayed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        numbers = [self.argnum] if isinstance(self.argnum, int) else list(self.argnum)
        names = _argument_names(self.f, list(range(len(args))), args)
        chosen = _argument_names(self.f, numbers, args)
        values = dict(zip(names, args, strict=True))
        inputs = Parameters(values, [(name,) for name in chosen], separate=True)
        copies = {name: copy.copy(value) for name, value in inputs.values().items()}
        values |= {name: inputs.tree.children[name].build(copies.get, keep=True) for name in chosen}
        with turn():
            if tuple(names) not in self.objectives:
                source = f"_function({', '.join(names)}, **_keywords)"
                cell = Cell(source, os.path.join(PACKAGE, source), {})
                cell.finish = _single if self.as_jacobian else None
                self.objectives[tuple(names)] = Replayed(cell, [(name,) for name in chosen])
            objective = self.objectives[tuple(names)]
            objective.cell.namespace.update(values, _function=self.f, _keywords=kwargs)
            found = objective.gradients(as_jacobian=self.as_jacobian)
        warn(found.findings)
        rows = np.shape(found.value) if self.as_jacobian else ()
        parts = [
            inputs.tree.children[name].build(lambda path: _or_zeros(found.get(path), copies[path], rows))
            for name in chosen
        ]
        return found.value, parts[0] if isinstance(self.argnum, int) else tuple(parts)


class _Several(Exception):
    pass


def _single(result: Any) -> Any:
    if not _is_single(result):
        raise _Several
    return result


def _is_single(result: Any) -> bool:
    return bool(number_kind(result)) or hasattr(result, "__array__") or result is None


def _or_zeros(gradient: Any, value: Any, rows: tuple[int, ...]) -> Any:
    return finished(like(value)[2].zeros(rows + np.shape(value)) if gradient is None else gradient, value, owned=True)


def _argument_names(f: Function, numbers: list[int], args: tuple[Any, ...]) -> list[str]:
    try:
        known = [p.name for p in inspect.signature(f).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        known = []
    for n in numbers:
        if not -len(args) <= n < len(args):
            raise DiffmagicError(f"argnum is {n}, but the call has {len(args)} positional arguments.")
        if isinstance(args[n], Box) and not is_traced(args[n]):
            raise DiffmagicError("diffmagic's gradients can't run inside autograd's. Use diffmagic for the outer one.")
    return [known[n % len(args)] if n % len(args) < len(known) else f"arg{n % len(args)}" for n in numbers]


def _outputs(result: Any, as_jacobian: bool) -> Parameters:
    """The numbers in a result. Only a Jacobian's may be a container."""
    if not as_jacobian or _is_single(result):
        result = as_result(result)
        result = result if number_kind(result) else result * 1.0
        if not as_jacobian:
            require_scalar(plain(result), "or use jacobian")
    return Parameters({"result": result}, [("result",)], separate=True)


def _pull(
    tape: Tape,
    start: int,
    inputs: Parameters,
    leaves: dict[str, Step],
    results: dict[str, tuple[Any, Step | None]],
    as_jacobian: bool,
) -> tuple[dict[str, dict[str, Any]], list[Finding]]:
    """For each output, the gradient of each leaf; and the findings."""
    found: dict[str, dict[str, Any]] = {}
    findings: list[Finding] = []
    whole = {leaf.name for leaf in inputs.leaves if leaf.whole}
    graphs = {output: Graph(tape, start, leaves, step) for output, (_, step) in results.items()}
    moved: set[str] = set()
    handed: set[int] = set()
    if as_jacobian:
        sizes = [[value for value, _ in results.values()], plain(list(inputs.values().values()))]
        require_room(*(sum(map(np.size, values)) for values in sizes))
    for output, (value, _) in results.items():
        analysis = Analysis(graphs[output], value, whole)
        analysis.idle = lambda step: is_idle(*step.position, ())
        gradients = pull_all(analysis, as_jacobian)
        concluded = analysis.conclude(gradients)
        findings += concluded
        if current_tape() is tape and any(x.kind == "escaped" for x in concluded):  # the outer gradient lacks it too
            graph = graphs[output]
            tape.escapes.unwatched += [
                step for step in graph.events if step.op.kind is Kind.ESCAPE and step in graph.feeding
            ]
        moved |= set(leaves).difference(*(x.params for x in concluded if x.kind in ABSENCES))
        found[output] = {}
        for leaf in inputs.leaves:
            raw, g = plain(leaf.value), gradients.get(leaf.name)
            if g is None:
                shape, dtype, module = like(raw)
                g = module.zeros((np.shape(value) if as_jacobian else ()) + shape, dtype)
            found[output][leaf.name] = COPY(g) if is_active(g) else fresh(finished(plain(g), raw, is_spare(g, handed)))
    return found, merged(findings, moved, moved)  # a parameter need only move one of the outputs
