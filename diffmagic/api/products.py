"""Products with a function's Jacobian, from either side."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.api.calls import Call, Function, Inputs, called, own
from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Value, like
from diffmagic.core.forward import Forward
from diffmagic.core.graph import demote
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, moved, step_of
from diffmagic.core.tape import current_tape
from diffmagic.core.values import copied
from diffmagic.diagnose.careful import finite, weights
from diffmagic.diagnose.hessians import hessian_product
from diffmagic.diagnose.spectra import Spectra
from diffmagic.dispatch.bridge import boxes
from diffmagic.model import paths, tree
from diffmagic.model.findings import DiffmagicError, Finding, warn
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import aligned, is_wrapper
from diffmagic.run.evaluate import pull_all
from diffmagic.run.recording import turn


def jvp(f: Function, x: Any, v: Any) -> tuple[Any, Any]:
    """`f(x)`, and its derivative along `v`. `v` has the structure of `x`, and the derivative that of `f(x)`."""
    inputs = Inputs(_function(f), 0, (x,))
    directions = _matched(inputs, inputs.names[0], v, "v", "x")
    if (loss := getattr(f, "gradient_of", None)) is not None and current_tape() is None:
        return _of_gradient(loss, inputs, directions)
    with called(f, inputs, {}, several=True) as call:
        seeds = {name: weights(_ones(value, bool)) for name, (value, _) in call.ends.items()}
        gradients, findings, spectra = pulled(call, seeds)
        tangents = _by_transposing(call, directions) if call.nested else pushed(call, directions, gradients, spectra)
        found = {name: own(tangents.get(name), value, set()) for name, (value, _) in call.ends.items()}
        if call.nested:
            demote(call.tape, call.start)
    still = {name for name, direction in directions.items() if not np.any(plain(direction))}
    warn([finding for finding in findings if not still.issuperset(finding.params)])
    return call.result, call.as_outputs(found.get, tangents=True)


def vjp(f: Function, x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`f(x)`, and its pullback: given weights `u` in the structure of `f(x)`, the gradient of the sum of `u * f(x)`.

    The pullback can be called any number of times, and doesn't run `f` again.
    """
    with called(f, Inputs(_function(f), 0, (x,)), {}, several=True, keep=True) as call:
        if not call.nested:  # the caller may change any array before the pullback runs
            call.tape.checkpoints.detach()
            call.ends = {name: (copied(value), end) for name, (value, end) in call.ends.items()}

    def pullback(u: Any) -> Any:
        if current_tape() is not (call.tape if call.nested else None):
            raise DiffmagicError("A pullback must be called in the same differentiated code as the vjp that made it.")
        with turn(), call.tape.held() if call.nested else contextlib.nullcontext():
            gradients, findings, _ = pulled(call, _matched(call.outputs, "result", u, "u", "f(x)"))
            found = call.delivered(gradients, set())
        warn([finding for finding in findings if finding.kind != "zero"])  # the weights may well be the cause
        return call.inputs.arranged(found.get, call.units())

    return call.result, pullback


def _function(f: Function) -> Function:
    if not callable(f):
        raise TypeError(f"expected a function to differentiate, not a {type(f).__name__}")
    return f


def _ones(value: Value, dtype: Any) -> Value:
    return device.module_of(value).ones(np.shape(value), dtype)[()]


def _matched(wanted: Parameters, root: str, given: Any, name: str, other: str) -> dict[str, Any]:
    """For each leaf, its counterpart in `given`, as a copy in the form of the leaf's gradient."""
    found = {}
    for leaf in wanted.leaves:
        value: Any = {root: given}
        shape, dtype, module = like(plain(leaf.value))
        here, there = (paths.spell((top, *leaf.path[1:])) for top in (name, other))
        try:
            for key in leaf.path:
                value = tree.get(value, key)
        except (LookupError, AttributeError, TypeError):
            raise DiffmagicError(f"{name} must have the structure of {other}, but there is no {here}.") from None
        if is_wrapper(value):  # a direction is a change of x, and weights are pure numbers
            labels = labels_at(leaf.name)
            value = adopt(
                aligned(labels.of_slope(None) if root == "result" else labels.of_change(), value, here, there)
            )
        with contextlib.suppress(ValueError):
            value = asarray(value)
        if like(plain(value)) is None or np.result_type(plain(value)).kind not in "fciub":
            raise DiffmagicError(f"{here} must be a number or an array of numbers, like {there}.")
        if np.shape(value) != shape:
            raise DiffmagicError(f"{here} has shape {np.shape(value)}, but {there} has shape {shape}.")
        if np.iscomplexobj(plain(value)) and dtype.kind != "c":
            raise DiffmagicError(f"{here} is complex, but {there} is real.")
        found[leaf.name] = (moved(value, module) * module.ones((), dtype)[()]).astype(dtype)
    return found


def pulled(call: Call, seeds: dict[str, Any]) -> tuple[dict[str, Any], list[Finding], Spectra]:
    """The gradient of a weighted sum of the outputs, the findings, and what mended it at repeated eigenvalues."""
    ends = [(name, value, end) for name, (value, end) in call.ends.items() if end is not None]
    _, value, end = next((each for each in ends if not finite(each[1])), ends[0] if ends else ("", 0.0, None))
    analysis = call.analysis(value, end)
    analysis.graph.outputs = [end for *_, end in ends]
    gradients = analysis.pull_from([(end, seeds[name]) for name, _, end in ends if end.live])
    gradients = {name: np.conj(g) if np.iscomplexobj(plain(g)) else g for name, g in gradients.items()}
    return gradients, call.conclude(analysis, gradients), analysis.spectra


def pushed(call: Call, directions: dict[str, Any], gradients: dict[str, Any], spectra: Spectra) -> dict[str, Any]:
    """A NaN is dropped if `gradients` show that it is harmless."""
    seeds = {call.leaves[name].index: np.expand_dims(direction, 0) for name, direction in directions.items()}
    rows = {name: end.index for name, (_, end) in call.ends.items() if end is not None}
    harmless = all(finite(np.where(directions[name] == 0, 0, g)) for name, g in gradients.items())
    for only_finite in (False, True):
        with boxes():
            if spectra.mended:
                found = spectra.tangents(directions, list(rows.values()))
            else:
                found = Forward(call.tape, 1, finite=only_finite).run(seeds, list(rows.values()))
        if finite(found) or not harmless:
            break
    return {name: tangent[0] for name, tangent in zip(rows, found, strict=True) if tangent is not None}


def _by_transposing(call: Call, directions: dict[str, Any]) -> dict[str, Any]:
    """Traced. A backward sweep is linear in its seeds, so a second one over it gives the tangents."""
    tape, start = call.tape, call.tape.size
    ends = {name: end for name, (_, end) in call.ends.items() if end is not None and end.live}
    seeds = {name: argument("seed", _ones(call.ends[name][0], end.like[1])) for name, end in ends.items()}
    gradients = call.analysis(0.0, None).pull_from([(ends[name], seed) for name, (_, seed) in seeds.items()])
    steps = [(step_of(g), directions[name]) for name, g in gradients.items()]  # reading a view adds a row to sweep
    found = Backward(tape, start).run([(step, v) for step, v in steps if step is not None and step.live])
    return {name: found.get(leaf) for name, (leaf, _) in seeds.items()}


def _of_gradient(loss: Function, inputs: Inputs, directions: dict[str, Any]) -> tuple[Any, Any]:
    """The gradient, and the Hessian times a vector. Tracing the backward sweep would keep the whole run in memory."""
    with called(loss, inputs, {}, several=False) as call:
        analysis = call.analysis(*call.ends["result"])
        gradients = pull_all(analysis, False)
        analysis.spectra.warn_of_second_order()
        findings = analysis.conclude(gradients)
        products, more = hessian_product(analysis.graph, directions)
    warn(list(dict.fromkeys(findings + more)), kinks=True)
    gradient, product = (
        inputs.arranged(call.delivered(found, set()).get, call.units()) for found in (gradients, products)
    )
    return gradient, product
