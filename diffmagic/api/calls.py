"""One traced call of a function, with some of its arguments as parameters."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from autograd.tracer import Box

from diffmagic.capture.code import hooks
from diffmagic.capture.code.relevance import is_idle
from diffmagic.capture.state.parameters import Parameters, number_kind
from diffmagic.core import gpus
from diffmagic.core.adoption import adopt, expose
from diffmagic.core.forms import Kind, Value, like
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, fresh, step_of
from diffmagic.core.tape import Step, Tape, current_tape, open_tape
from diffmagic.core.values import Array, is_active, is_traced
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.graph import Graph
from diffmagic.dispatch.routing import dispatch
from diffmagic.dispatch.whole import note_obstacle
from diffmagic.model import tree
from diffmagic.model.findings import DiffmagicError, Finding, MutationError
from diffmagic.model.labelled import Labelled, Relabel, as_change, as_slope, labelled, labels_at
from diffmagic.model.labels import PLAIN, Labels, Pint, is_dataset, is_wrapper
from diffmagic.run.evaluate import as_result, finished, is_spare, require_scalar
from diffmagic.run.recording import recording, turn

Function = Callable[..., Any]
ArgNum = int | Sequence[int]


class Inputs(Parameters):
    """The numbers in the arguments that `argnum` picks."""

    def __init__(self, f: Function, argnum: ArgNum, args: tuple[Any, ...]) -> None:
        self.args, self._single = args, isinstance(argnum, int)
        self.numbers = [argnum] if isinstance(argnum, int) else list(argnum)
        self.names = argument_names(f, self.numbers, args)
        chosen = {name: args[n] for name, n in zip(self.names, self.numbers, strict=True)}
        super().__init__(chosen, [(name,) for name in self.names], separate=True)

    def replaced(self, value_of: Callable[[str], Value]) -> list[Any]:
        """All the arguments, with other values for the leaves."""
        given = list(self.args)
        for name, n in zip(self.names, self.numbers, strict=True):
            given[n] = self.tree.children[name].build(value_of, True, dressed)
        return given

    def arranged(self, value_of: Callable[[str], Value], result: Labels | None = None) -> Any:
        """A derivative of `result` for each leaf, in the structure of the picked argument, or in a tuple of those."""
        dress = functools.partial(dressed, relabel=as_slope(result))
        parts = tuple(self.tree.children[name].build(value_of, dress=dress) for name in self.names)
        return parts[0] if self._single else parts


def dressed(name: str, value: Any, relabel: Relabel | None = None) -> Any:
    """Like `labelled`, for entries that may be traced."""
    if not isinstance(name, Labelled) or not is_traced(value):
        return labelled(name, value, relabel)
    labels = name.labels if relabel is None else relabel(name.labels)
    if type(value) is Array or type(labels) is not Pint or labels.inner is not PLAIN:  # the tape knows it by its memory
        made = labels.on(expose(dispatch(np.asarray, (value,), {})))
    else:  # the package's constructor may not take a tracer
        made = labels.on(number := plain(value))
        tree.put(made, next(key for key, item in tree.slots(made) if item is number), value)
    return open_tape().workspace.capture.reach(made)


def argument_names(f: Function, numbers: Iterable[int], args: tuple[Any, ...]) -> list[str]:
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


@dataclass
class Call:
    """`ends` has the plain value and the step of each of the `outputs`. `result` is traced if the call is `nested`."""

    tape: Tape
    start: int
    nested: bool
    inputs: Inputs
    leaves: dict[str, Step]
    result: Any
    aux: Any
    outputs: Parameters
    ends: dict[str, tuple[Any, Step | None]]

    def analysis(self, value: Value, end: Step | None) -> Analysis:
        whole = {leaf.name for leaf in self.inputs.leaves if leaf.whole}
        analysis = Analysis(Graph(self.tape, self.start, self.leaves, end), value, whole)
        analysis.idle = lambda step: is_idle(*step.position, ())
        return analysis

    def conclude(self, analysis: Analysis, gradients: dict[str, Any]) -> list[Finding]:
        findings, graph = analysis.conclude(gradients), analysis.graph
        if self.nested and any(x.kind == "escaped" for x in findings):  # the outer gradient lacks it too
            escapes = (step for step in graph.events if step.op.kind is Kind.ESCAPE)
            self.tape.escapes.unwatched += [step for step in escapes if step in graph.feeding]
        return findings

    def delivered(self, gradients: dict[str, Any], handed: set[int], rows: tuple[int, ...] = ()) -> dict[str, Any]:
        """A gradient for each leaf, for the caller to keep. One that is missing is zeros."""
        return {leaf.name: own(gradients.get(leaf.name), leaf.value, handed, rows) for leaf in self.inputs.leaves}

    def as_outputs(self, value_of: Callable[[str], Value], tangents: bool = False) -> Any:
        """In the structure of the result. Only `tangents` get its labels."""
        dress = functools.partial(dressed, relabel=as_change) if tangents else lambda _, value: value
        return self.outputs.tree.children["result"].build(value_of, dress=dress)

    def units(self) -> Labels | None:
        """The labels of any output, if all have the same unit."""
        found = {str(labels_at(name).unit): labels_at(name) for name in self.ends}
        return found.popitem()[1] if len(found) == 1 else None


def own(derivative: Value, value: Value, handed: set[int], rows: tuple[int, ...] = ()) -> Value:
    if derivative is None:
        shape, dtype, module = like(plain(value))
        derivative = module.zeros(rows + shape, dtype)
    if is_active(derivative):
        return COPY(derivative)
    return fresh(finished(plain(derivative), plain(value), is_spare(derivative, handed)))


@contextlib.contextmanager
def called(
    f: Function, inputs: Inputs, kwargs: dict[str, Any], several: bool, has_aux: bool = False, keep: bool = False
) -> Iterator[Call]:
    """The call can be differentiated inside the block, and with `keep` later too. With `several`, it may give any nest.

    Inside another gradient, it goes on that one's tape.
    """
    outer = current_tape()
    if outer is not None:
        note_obstacle("a gradient inside the cell can't be recorded")
    with contextlib.ExitStack() as stack:
        stack.enter_context(turn())
        opening = contextlib.nullcontext((outer, outer.workspace.capture)) if outer else recording(sys._getframe())
        with opening as (tape, swap):
            if outer is not None:
                stack.enter_context(tape.held())
            elif not keep:
                stack.callback(tape.release)
            gpus.settle_on(plain(leaf.value) for leaf in inputs.leaves)
            start = tape.size
            values = {leaf.name: leaf.value if leaf.labelled is None else adopt(leaf.value) for leaf in inputs.leaves}
            made = {name: argument(name, value) for name, value in values.items()}
            given, kwargs = swap.reach(inputs.replaced(lambda path: made[path][1])), swap.reach(dict(kwargs))
            aux = swap.reach([None, None])  # the end of the run makes what it holds plain
            try:
                with gpus.as_the_user() if outer is None else contextlib.nullcontext():
                    result = interruptibly(functools.partial(hooks.call(swap.reach(f)), *given, **kwargs))
                hooks.caught()
            except MutationError as error:
                if outer is not None and set(error.finding.params) <= set(made):
                    tape.workspace.refusal = None  # it would be raised without the outer gradient, which may catch it
                raise
            if has_aux:
                result, aux[0] = _pair(result)
            outputs = _outputs(result, several)
            aux[1] = [leaf.labelled for leaf in outputs.leaves]
            ends = {
                leaf.name: as_result(leaf.value if leaf.labelled is None else leaf.labelled) for leaf in outputs.leaves
            }
            ends = {name: (plain(value), step_of(value)) for name, value in ends.items()}
        leaves = {name: step for name, (step, _) in made.items()}
        yield Call(tape, start, bool(outer), inputs, leaves, result if outer else plain(result), aux[0], outputs, ends)


def _pair(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DiffmagicError(
            f"With has_aux=True, the function must return a pair (loss, aux), but it gave a {type(result).__name__}"
            + (f" of {len(result)} items." if isinstance(result, tuple | list) else ".")
        )
    return result


def is_single(result: Any) -> bool:
    return bool(number_kind(result)) or (hasattr(result, "__array__") and not is_dataset(result)) or result is None


def _outputs(result: Any, several: bool) -> Parameters:
    """The numbers in a result."""
    if not several or is_single(result):
        if isinstance(result, tuple) and len(result) == 2:
            raise DiffmagicError(
                "The loss must be one number, but the function gave a pair. If the second is no part of the loss, "
                "pass has_aux=True; for the derivatives of both, use jacobian."
            )
        entries = as_result(result)
        if not (is_wrapper(result) and number_kind(entries)):
            result = entries if number_kind(entries) else entries * 1.0
        if not several:
            require_scalar(plain(entries), "or use jacobian")
    return Parameters({"result": result}, [("result",)], separate=True)
