"""One run of a program with implicit parameters: from the declared paths to `Gradients`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.code.relevance import is_idle, rebinding
from diffmagic.capture.programs import Cell, Program
from diffmagic.capture.state.install import drop_state, install, rebound
from diffmagic.capture.state.parameters import Leaf, Parameters
from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import Value, like
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.marks import watch
from diffmagic.core.nests import plain
from diffmagic.core.op import step_of
from diffmagic.core.relocation import Relocation
from diffmagic.core.tape import Step, Tape, current_tape
from diffmagic.core.values import copied, is_array, is_traced
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.jacobian import jacobian
from diffmagic.diagnose.probes import Probes
from diffmagic.diagnose.report import REBOUND
from diffmagic.dispatch.routing import dispatch
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labels import entries_of, is_dataset, is_wrapper, units_of
from diffmagic.model.results import Details, Gradients
from diffmagic.run.recording import recording, turn


@dataclass
class Run:
    """A finished forward run. `result` is traced while the tape is still recording."""

    tape: Tape
    program: Program
    parameters: Parameters
    leaves: dict[str, Step]
    result: Any
    step: Step | None
    storage: dict[str, str] = field(default_factory=dict)  # the leaves that turned out not to be parameters, and why
    rebound: list[Leaf] = field(default_factory=list)

    def value(self) -> Any:
        return copied(plain(self.result))

    def analysis(self) -> Analysis:
        whole = {leaf.name for leaf in self.parameters.leaves if leaf.whole}
        analysis = Analysis(Graph(self.tape, 0, self.leaves, self.step), plain(self.result), whole)
        program = self.program
        shared = functools.cache(program.shared if isinstance(program, Cell) else set)
        idle = functools.cache(lambda context, offset: is_idle(context, offset, shared()))
        analysis.idle = lambda step: idle(*step.position)
        if isinstance(program, Cell):
            analysis.earlier = program.remarks
        else:
            analysis.by_place = {leaf.name for leaf in self.parameters.leaves if not is_array(leaf.value)}
        for leaf in self.rebound:
            spellings = {paths.spell(leaf.path[:end]) for end in range(1, len(leaf.path) + 1)}
            where = rebinding(program.filename, spellings) if isinstance(program, Cell) else ()
            analysis.report.add_at(REBOUND, [leaf.name], where)
        return analysis


@contextlib.contextmanager
def traced_run(
    program: Program,
    parameters: Parameters,
    undo_writes: bool = False,
    on_device: str | None = None,
    before: Callable[[Tape], None] | None = None,
    after: Callable[[Run], None] | None = None,
) -> Iterator[Run]:
    """Run the program once on a tape, which can be differentiated inside the block.

    `before` and `after` are called while the tape is recording. With `undo_writes`, the arrays that the program
    wrote to get their old entries back at the end of the block.
    """
    if (outer := current_tape()) is not None:
        message = (
            "A magic, a CellFunction or gradient() can't run inside code that is being differentiated. "
            "For a gradient inside a gradient, use diffmagic.grad."
        )
        outer.refuse(DiffmagicError(message))
    tape = None
    with turn():
        try:
            with recording(sys._getframe(2)) as (tape, swap):
                tape.workspace.backups = [] if undo_writes else None
                if (module := device.named(on_device)) is not None:
                    tape.policy.device, tape.policy.relocation = module, Relocation(module)
                    swap.outgoing = tape.policy.relocation.back
                    tape.workspace.cleanups += [] if undo_writes else [tape.policy.relocation.write_back]
                installed = {leaf: install(leaf, parameters, swap) for leaf in parameters.leaves}
                if before is not None:
                    before(tape)
                if isinstance(parameters.namespace, dict):
                    swap.reach_names(parameters.namespace, tuple(parameters.tree.children))
                program.walk(swap)
                result = as_result(program.run(traced=True))
                if isinstance(program, Cell) and program.watching and program.last_line:
                    watch(program.last_line, result)
                run = Run(tape, program, parameters, {}, result, step_of(result))
                drop_state(parameters, installed, tape, run.step)
                run.storage = {
                    leaf.name: parameters.skipped[leaf.name] for leaf in installed if leaf.name in parameters.skipped
                }
                run.rebound = rebound(parameters, installed)
                run.leaves = {leaf.name: installed[leaf].step for leaf in parameters.leaves}
                if after is not None:
                    after(run)
            yield run
        finally:
            if tape is not None:
                with uninterrupted():
                    for array, entries in reversed(tape.workspace.backups or ()):
                        array[...] = entries
                    tape.release()


def as_result(value: object) -> Any:
    """A program's result as a traced or plain number or array, without its labels."""
    if np.ma.isMaskedArray(value) and np.ndim(value) == 0 and np.ma.is_masked(value):
        raise DiffmagicError("The loss must be a number, but it is masked. Are all the entries that it sums masked?")
    if is_dataset(value):
        raise DiffmagicError("The loss must be a number, but it is a Dataset. Pick a variable, or use .to_dataarray().")
    if isinstance(value, list | tuple) and len({str(units_of(item).unit) for item in value if is_wrapper(item)}) > 1:
        raise DiffmagicError("The loss is a list of quantities in different units. Convert them to one, or use a dict.")
    if is_wrapper(value):
        value = adopt(entries_of(value))
    if (
        not is_traced(value)
        and like(value) is None
        and (isinstance(value, list | tuple) or hasattr(value, "__array__"))
    ):
        with contextlib.suppress(ValueError):
            value = dispatch(np.asarray, (value,), {})
    raw = plain(value)
    if like(raw) is None or np.result_type(raw if hasattr(raw, "dtype") else type(raw)).kind not in "fciub":
        what = "None" if raw is None else f"a {type(raw).__name__}"
        advice = " Does a function lack its `return`, or is the last line a print?" if raw is None else ""
        raise DiffmagicError(f"The loss must be a number, but it is {what}.{advice}")
    if np.iscomplexobj(raw):
        raise DiffmagicError("The loss is complex, and a gradient needs a real one. Take abs(...) ** 2 or .real.")
    return value


def require_scalar(value: Any, advice: str) -> None:
    if np.size(value) != 1:
        raise DiffmagicError(
            f"The loss must be one number, but it has shape {np.shape(value)}. "
            f"Reduce it with np.sum or np.mean, {advice}."
        )


def pull_all(analysis: Analysis, as_jacobian: bool) -> dict[str, Any]:
    """The gradients or Jacobians of the leaves that have one, as d/dre + 1j * d/dim."""
    result = analysis.graph.result
    if as_jacobian:
        found = jacobian(analysis)
    else:
        found = analysis.pull(None if result is None else result.like[2].ones(result.like[0], result.like[1])[()])
    return {name: np.conj(g) if np.iscomplexobj(plain(g)) else g for name, g in found.items()}


def finished(gradient: Value, value: object, owned: bool = False) -> Value:
    """A gradient for the user to keep: a scalar for a scalar, or else an array of its own on the parameter's device."""
    if gradient is None:
        return None
    module, dtype = device.module_of(value), like(value)[1]
    if module is np:
        gradient = device.to_host(gradient)
    if is_array(value) or np.ndim(gradient):
        return module.asarray(gradient, dtype) if owned else module.array(gradient, dtype)
    return dtype.type(gradient) if isinstance(value, np.generic) else np.asarray(gradient, dtype).item()


def is_spare(g: Value, handed: set[int]) -> bool:
    """Whether a rule's result is as good as a copy: it fills memory of its own, which no other leaf has been handed."""
    if not is_array(g) or g.size < 2 or not device.writeable(g):
        return False
    owner, before = device.owner(g), len(handed)
    handed.add(id(owner))
    return len(handed) > before and (owner is g or (owner.size == g.size and g.flags.c_contiguous))


def gradients_of(
    run: Run, as_jacobian: bool = False, program: Program | None = None, checking: bool = False
) -> Gradients:
    parameters, value = run.parameters, plain(run.result)
    if not as_jacobian:
        require_scalar(value, "or add --jacobian")
    analysis = run.analysis()
    analysis.marks = probes = Probes(run.tape.events)
    found = pull_all(analysis, as_jacobian)
    findings = analysis.conclude(found)
    if parameters.automatic:  # nobody asked for these
        unused = {name for finding in findings if finding.kind == "unused" for name in finding.params}
        if len(unused) < len(parameters.leaves):
            findings = [finding for finding in findings if finding.kind != "unused"]
            for leaf in [leaf for leaf in parameters.leaves if leaf.name in unused]:
                parameters.skip(leaf, "the loss doesn't depend on it")
    entries, handed = {}, set[int]()
    for leaf in parameters.leaves:
        g: Any = found.get(leaf.name)
        entries[leaf.name] = finished(g, leaf.value, is_spare(g, handed) or as_jacobian)
    details = Details(parameters.values(), parameters.tree, parameters.skipped, "Jacobian" if as_jacobian else "")
    details.units = run.program.units
    details.deciding = analysis.graph.deciding() if checking else None
    seen = probes.collected()
    details.probes = [probe for label, probe in seen.items() if isinstance(label, str)]
    if isinstance(program, Cell) and program.watching:
        for number, text in list(enumerate(program.source.splitlines(), 1))[program.first_line - 1 :]:
            here = [
                probe
                for label, probe in seen.items()
                if label == number or (type(label) is tuple and label[0] == number)
            ]
            details.lines.append((number, text, here))
    value = value if run.tape.policy.relocation is None else run.tape.policy.relocation.back(value)
    return Gradients(entries, copied(value), findings, details)
