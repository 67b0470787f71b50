"""An objective that is the sum of a cell over items, in their order, with one item's tape in memory at a time."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from diffmagic.batches.items import bindings, fetched, items_of
from diffmagic.batches.state import Contents, State
from diffmagic.capture.state.assign import Assignment
from diffmagic.capture.state.parameters import Parameters
from diffmagic.capture.state.walk import Walk, names_in
from diffmagic.core import device
from diffmagic.core.randomness import Bookmark
from diffmagic.core.values import copied, is_array
from diffmagic.model.findings import ABSENCES, DiffmagicError, Finding, merged
from diffmagic.model.labels import entries_of, is_dataset, is_wrapper
from diffmagic.model.results import Details, Gradients
from diffmagic.run.evaluate import as_result
from diffmagic.run.objective import Objective
from diffmagic.run.recording import turn
from diffmagic.run.repeats import Start
from diffmagic.run.variation import alike
from diffmagic.run.workers import Repeated, run_for_real

_ABSENT = object()


class Batched(Repeated):
    """`source` is evaluated anew for each pass, so it may be a call that makes a generator."""

    def __init__(self, inner: Objective, names: tuple[str, ...], source: str) -> None:
        super().__init__(inner.cell, inner.declared, inner.device)
        self.inner, self.names, self.source, self.estimated = inner, names, source, inner.estimated
        inner.inputs = names

    def parameters(self, afresh: bool = False) -> Parameters:
        return self.inner.parameters(afresh)

    def single(self) -> Objective:
        return self.inner

    def walk(self, walk: Walk) -> None:
        self.cell.walk(walk)
        walk.reach_names(self.cell.namespace, names_in(compile(self.source, "<--over>", "eval")))

    def hold(self, steady: bool) -> None:
        self.steady = self.inner.steady = steady

    def _items(self) -> tuple[Iterator[Any], int | None]:
        try:
            code = compile(self.source, "<--over>", "eval")
            _require_constant(self, code)
            source = eval(code, self.cell.namespace)
        except (NameError, SyntaxError) as error:
            raise DiffmagicError(f"--over can't read {self.source}: {error}") from None
        items, total = items_of(source, self.names, self.source)
        first = next(items, _ABSENT)
        if first is _ABSENT:
            advice = " A generator can be used only once: give --over the call that makes it, or a list."
            raise DiffmagicError(f"{self.source} has no items, so there is nothing to sum.{advice * (total is None)}")
        return itertools.chain([first], items), total

    def _each(self, what: str, argument: Any = None) -> Iterator[Any]:
        items, total = self._items()
        tasks = ((what, argument, number, item) for number, item in enumerate(items))
        for done, result in enumerate(self.workers.map(_on_item, self, tasks), 1):
            self.report("batch", done, total)
            yield result

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        return self._summed(self._each("gradients", as_jacobian))

    def name_of(self, item: Any) -> str:
        return f"batch {item[2]} of {self.source}"

    def state(self, fitted: Collection[str]) -> tuple[State, int]:
        """What a pass over the batches leaves for the next, and how many there are. The pass is taken back."""
        items = enumerate(self._items()[0])
        if not self.workers.remote:
            return _survey(self, (fitted, items, 0))
        found = list(self.workers.map(_survey, self, ((fitted, [item], item[0]) for item in items)))
        return State(*map(any, zip(*(state for state, _ in found), strict=True))), len(found)

    def one_by_one(self, real: bool = False) -> Generator[Callable[[], Gradients], None, None]:
        """For one item after another, round and round, a function that gives its gradients."""

        def gradients(number: int, item: Any) -> Gradients:
            if real:  # its state has to stay in the kernel
                return self._summed([_on_item(self, ("real", False, number, item))])
            return self._summed(self.workers.map(_on_item, self, [("gradients", False, number, item)]))

        while True:
            for number, item in enumerate(self._items()[0]):
                yield functools.partial(gradients, number, item)

    def carry(self, before_each: Callable[[], None]) -> None:
        """A real pass in the kernel, for the state that it leaves."""
        for number, item in enumerate(self._items()[0]):
            before_each()
            with _batch(self, number, item):
                run_for_real(self.inner)

    def value(self) -> Any:
        return sum(self._each("value"))

    def one_value(self) -> Any:
        return next(iter(self.workers.map(_on_item, self, [("one_value", None, 0, next(self._items()[0]))])))

    def untraced(self) -> Any:
        return sum(self._each("untraced"))

    def second(self, direction: Any = None) -> tuple[np.ndarray, list[Finding]]:
        total: Any = 0
        findings: list[Finding] = []
        for matrix, found in self._each("second", direction):
            total, findings = total + matrix, merged([*findings, *found], (), ())
        return total, [finding for finding in findings if finding.kind not in ABSENCES]

    def _summed(self, results: Iterable[Any]) -> Gradients:
        value: Any = 0
        sums: dict[str, Any] = {}
        variances: dict[str, Any] = {}
        findings: list[Finding] = []
        count, idle = 0, dict[str, str]()  # the leaves that every batch skipped
        for part, gradients, errors, found, skipped, how in results:
            each = f", each {how}" if isinstance(self.inner, Repeated) else ""
            value, count = value + part, count + 1
            idle = skipped if count == 1 else {name: why for name, why in idle.items() if name in skipped}
            sums |= {name: sums[name] + g if name in sums else g for name, g in gradients.items() if g is not None}
            variances |= {name: variances.get(name, 0) + e**2 for name, e in errors.items() if e is not None}
            findings = merged([*findings, *(f for f in found if f.kind != "noisy")], (), ())
        parameters = self.parameters()
        for leaf in [leaf for leaf in parameters.leaves if leaf.name in idle]:
            parameters.skip(leaf, idle[leaf.name])
        names = parameters.values()
        findings = merged(findings, sums, [name for name, g in sums.items() if np.any(g)])
        details = Details(names, parameters.tree, parameters.skipped, f"summed over {count:,} batches{each}")
        details.units = self.cell.units
        stderr = {name: variances[name] ** 0.5 if name in variances else None for name in names}
        return Gradients({name: sums.get(name) for name in names}, value, findings, details, stderr)


class _Reached(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.others: set[int] = set()

    def convert(self, value: Any) -> Any:
        self.arrays += [value] if is_array(value) else []
        self.others.add(id(value))
        return value

    def other(self, value: object) -> None:
        for part in value.data_vars.values() if is_dataset(value) else [value]:  # type: ignore[attr-defined]
            if is_wrapper(part):
                self.convert(entries_of(part))


def _require_constant(objective: Batched, code: CodeType) -> None:
    """The items are made outside the tape, so a parameter's part in them would be lost."""
    reached, namespace = _Reached(), objective.cell.namespace
    reached.reach_names(namespace, names_in(code))
    for leaf in objective.parameters().leaves:
        in_memory = is_array(leaf.value) and any(device.overlap(leaf.value, array) for array in reached.arrays)
        in_memory = in_memory or id(leaf.labelled) in reached.others or id(leaf.labelled) in reached.seen
        if in_memory or (leaf.path[0] in reached.scopes[id(namespace)][1] and not is_array(leaf.value)):
            raise DiffmagicError(
                f"--over {objective.source} reads the parameter {leaf.name}, whose gradient would miss that use. "
                "Iterate over data or indices, and use the parameter inside the cell."
            )


@contextlib.contextmanager
def _bound(namespace: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: namespace.get(name, _ABSENT) for name in values}
    try:
        namespace.update(values)
        yield
    finally:
        for name, value in before.items():
            namespace.pop(name, None)
            if value is not _ABSENT:
                namespace[name] = value


@contextlib.contextmanager
def _batch(objective: Batched, number: int, item: Any) -> Iterator[None]:
    values = bindings(fetched(item), objective.names)
    try:
        with turn(), _bound(objective.cell.namespace, values):
            objective.inner.stream = number
            yield
    except Exception as error:
        error.add_note(f"This happened in batch {number} of {objective.source}, counting from 0.")
        raise


def _survey(objective: Batched, task: tuple[Collection[str], Iterable[tuple[int, Any]], int]) -> tuple[State, int]:
    """Run some batches in turn, and then the first again from the same random numbers."""
    items, inner = iter(task[1]), objective.inner
    places = Assignment(inner.cell, inner.parameters())

    def loss(item: tuple[int, Any]) -> Any:
        places.reclaim(task[0])
        with _batch(objective, *item):
            return copied(run_for_real(inner))

    with turn():
        start, before = Start(inner.cell), Contents(inner.cell, objective.names)
        draws, first, count = Bookmark(start.snapshot.generators), next(items), 1
        try:
            value = loss(first)
            for item in items:
                loss(item)
                count += 1
            places.reclaim(task[0])
            if not before.differs(Contents(inner.cell, objective.names)):
                return State(), count
            draws()
            a, b = (np.asarray(device.to_host(as_result(each))) for each in (value, loss(first)))
            return State(True, not alike(a, b)), count
        finally:
            start.rewind()


def _on_item(objective: Batched, task: tuple[str, Any, int, Any]) -> Any:
    what, argument, number, item = task
    inner = objective.inner
    with _batch(objective, number, item):
        if what == "untraced":  # like a traced batch, it leaves nothing behind for the next
            start = Start(inner.cell)
            try:
                return copied(inner.untraced())
            finally:
                start.rewind(draws=False)
        if what not in ("gradients", "real"):
            return getattr(inner, what)(*([argument] if what == "second" else []))
        found = inner.gradients(what == "real", argument)
    findings = [
        f if f.kind in (*ABSENCES, "eager") else dataclasses.replace(f, message=f"{f.message}, first in batch {number}")
        for f in found.findings
    ]
    return found.value, found._entries, found.stderr._entries, findings, found._details.skipped, found._details.title
