"""Differentiating Python functions, with or without IPython."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.api.calls import ArgNum, Function, Inputs, argument_names, called, is_single
from diffmagic.capture.programs import Cell, Thunk
from diffmagic.capture.state.parameters import Parameters
from diffmagic.compiler.replayed import Replayed, require_llvm
from diffmagic.core.forms import form_of, like
from diffmagic.core.graph import demote
from diffmagic.core.nests import plain
from diffmagic.core.positions import PACKAGE
from diffmagic.core.tape import current_tape
from diffmagic.core.values import is_array
from diffmagic.diagnose.jacobian import require_room
from diffmagic.model.findings import ABSENCES, Finding, merged, warn
from diffmagic.model.labelled import labels_at
from diffmagic.model.results import Gradients
from diffmagic.run.evaluate import finished, gradients_of, pull_all, traced_run
from diffmagic.run.recording import turn


def grad(f: Function, argnum: ArgNum = 0, compile: bool = False, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `f` with respect to one positional argument, or a tuple of them.

    The gradient has the argument's structure. One that is missing is zeros, and comes with a `GradientWarning`.
    With `compile`, later calls replay a recording of `f`, and so don't have its side effects.
    With `has_aux`, `f` returns `(loss, aux)`, the function gives `(gradient, aux)`, and nothing is replayed.
    """
    both = value_and_grad(f, argnum, compile, has_aux)

    def compute(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    transformed = _transformed(f, compute)
    transformed.gradient_of = f if argnum == 0 and not has_aux else None  # type: ignore[attr-defined]
    return transformed


def value_and_grad(f: Function, argnum: ArgNum = 0, compile: bool = False, has_aux: bool = False) -> Function:
    """Like `grad`, but the function gives `(value, gradient)`; or with `has_aux`, `((loss, aux), gradient)`."""
    eager = functools.partial(_differentiate, f, argnum, has_aux=has_aux)
    return _transformed(f, _Compiled(f, argnum) if compile and not has_aux else eager)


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
    has_aux: bool = False,
) -> tuple[Any, Any]:
    inputs = Inputs(f, argnum, args)
    found: dict[str, dict[str, Any]] = {}
    findings: list[Finding] = []
    moved: set[str] = set()  # a parameter need only move one of the outputs
    handed: set[int] = set()
    with called(f, inputs, kwargs, as_jacobian, has_aux) as call:
        if as_jacobian:
            sizes = [[value for value, _ in call.ends.values()], plain(list(inputs.values().values()))]
            require_room(*(sum(map(np.size, values)) for values in sizes))
        for output, analysis in {output: call.analysis(*end) for output, end in call.ends.items()}.items():
            gradients = pull_all(analysis, as_jacobian)
            concluded = call.conclude(analysis, gradients)
            findings += concluded
            moved |= set(call.leaves).difference(*(x.params for x in concluded if x.kind in ABSENCES))
            found[output] = call.delivered(gradients, handed, np.shape(analysis.value) if as_jacobian else ())
        if call.nested:
            demote(call.tape, call.start)
    warn([x for x in merged(findings, moved, moved) if x.kind not in unreported], kinks)
    derivatives = call.as_outputs(lambda output: inputs.arranged(found[output].get, labels_at(output)))
    return (call.result, call.aux) if has_aux else call.result, derivatives


class _Compiled:
    """A call as a one-line cell, whose parameters are copies of the arguments."""

    def __init__(self, f: Function, argnum: ArgNum, as_jacobian: bool = False) -> None:
        self.f, self.argnum, self.as_jacobian = f, argnum, as_jacobian
        self.several = False  # the result has turned out to be a container
        self.objectives: dict[tuple[str, ...], Replayed] = {}
        self.copies: dict[str, Any] = {}
        require_llvm()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        # Inside another gradient, the steps belong on its tape. Labelled arrays can't be replayed.
        if current_tape() is None and not self.several and not self._has_labels(args):
            try:
                return self._replayed(args, kwargs)
            except _Several:
                self.several = True
        return _differentiate(self.f, self.argnum, args, kwargs, self.as_jacobian)

    def _has_labels(self, args: tuple[Any, ...]) -> bool:
        bare = all(is_array(arg) or isinstance(arg, float) for arg in args)
        return not bare and any(leaf.labelled is not None for leaf in Inputs(self.f, self.argnum, args).leaves)

    def _replayed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        inputs, names = Inputs(self.f, self.argnum, args), argument_names(self.f, range(len(args)), args)
        given, found = inputs.values(), None
        with turn():
            if tuple(names) not in self.objectives:
                source = f"_function({', '.join(names)}, **_keywords)"
                cell = Cell(source, os.path.join(PACKAGE, source), {})
                cell.finish = _single if self.as_jacobian else None
                self.objectives[tuple(names)] = Replayed(cell, [(name,) for name in inputs.names])
            objective = self.objectives[tuple(names)]

            def bind() -> None:
                values = zip(names, inputs.replaced(self.copies.get), strict=True)
                objective.cell.namespace.update(values, _function=self.f, _keywords=kwargs)

            if _forms(given) == _forms(self.copies):  # a replay needs no copies, so the old ones stand in
                bind()
                found = objective.replayed_at(objective.parameters(), given, self.as_jacobian)
            if found is None:
                self.copies = {name: copy.copy(value) for name, value in given.items()}
                bind()
                found = objective.gradients(as_jacobian=self.as_jacobian)
        warn(found.findings)
        rows = np.shape(found.value) if self.as_jacobian else ()
        entries, units = found._entries, found._details.units
        value = found.value if units is None else units.on(found.value)
        return value, inputs.arranged(lambda path: _or_zeros(entries.get(path), given[path], rows), units)


def _forms(values: dict[str, Any]) -> list[Any]:
    return [(name, form_of(value)) for name, value in values.items()]


class _Several(Exception):
    pass


def _single(result: Any) -> Any:
    if not is_single(result):
        raise _Several
    return result


def _or_zeros(gradient: Any, value: Any, rows: tuple[int, ...]) -> Any:
    return finished(like(value)[2].zeros(rows + np.shape(value)) if gradient is None else gradient, value, owned=True)
