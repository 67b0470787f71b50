"""What a run keeps beside its steps."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from diffmagic.core.deferred import Checks
from diffmagic.core.forms import Function, Value
from diffmagic.model.findings import DiffmagicError

if TYPE_CHECKING:
    from diffmagic.core.tape import Step
    from diffmagic.core.values import Memory


@dataclass(slots=True)
class Escapes:
    """Where traced values have gone that the tape can't follow."""

    marked: dict[Hashable, tuple[Any, Any]] = field(default_factory=dict)  # an object, file or digits: it, and its step
    unwatched: list["Step"] = field(default_factory=list)  # escapes whose result is taken to reach the loss
    texts: list[tuple[str, "Step"]] = field(default_factory=list)  # while compiling: text that is not yet shown
    overheard: dict[int, bool] = field(default_factory=dict)  # steps that outside threads read; whether they shipped it
    digests: list[Hashable] = field(default_factory=list)  # the bytes and the hashes of moving values
    queued: bool = False  # the run has put something in a queue, which any thread may take


class Capture(Protocol):
    """Puts what the run newly reaches on the tape."""

    def reach(self, value: Value) -> Value: ...
    def reach_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None: ...
    def follow(self, function: Function) -> Any: ...
    def as_array(self, value: object) -> Value: ...
    def traced_in(self, values: object) -> list[Value]: ...
    def prepare(self, kind: type) -> None: ...
    def callable(self, func: Function) -> Any: ...
    def aside(self, roots: object, lost: Callable[[Any], Any]) -> AbstractContextManager[None]: ...


@dataclass(slots=True)
class Workspace:
    """The notebook's side of a run: the memory that it shares, and what is to be put back."""

    owners: weakref.WeakValueDictionary[int, "Memory"] = field(default_factory=weakref.WeakValueDictionary)
    pinned: set["Memory"] = field(default_factory=set)  # those of `owners` that must outlive their views
    backups: list[tuple[Value, Value]] | None = None  # if a list: arrays as they were before the run wrote
    cleanups: list[Callable[[], object]] = field(default_factory=list)  # called when the run ends
    capture: Capture = None  # type: ignore[assignment]  # a tape of a rule's own has none
    ready: dict[int, Any] = field(default_factory=dict)  # the user's callable objects that it has reached
    afresh: set[int] = field(default_factory=set)  # tests that are the first of their kind in one call of a callback
    selections: dict[int, int] = field(default_factory=dict)  # for a read or a write by a mask: the mask's row
    selected: set[int] = field(default_factory=set)  # how many entries those took
    traced_sweeps: list[range] = field(default_factory=list)  # the rows that backward sweeps have added
    formulas: Checks = field(default_factory=Checks)  # on a device: whether each gave the library's value
    bounds: Checks = field(default_factory=Checks)  # for a NumPy cell on a GPU: whether indices were in range
    callbacks: int = 0  # how often a library has called one of the user's functions, or a rule has taken one up
    refusal: DiffmagicError | None = None  # it ends the run, even if the cell catches it
