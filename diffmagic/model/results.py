"""What a run gives back, as plain data."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any

from diffmagic.model import paths, stored
from diffmagic.model.findings import DiffmagicError, Finding, listed
from diffmagic.model.labelled import Labelled, Relabel, as_slope, labelled
from diffmagic.model.labels import Labels
from diffmagic.model.tree import Tree


@singledispatch
def render(result: Any, form: str) -> str:
    """A result as "text" or "html". The display layer registers how."""
    raise NotImplementedError


@singledispatch
def draw(result: Any) -> Any:
    """A result as a Matplotlib figure. The display layer registers how."""
    raise NotImplementedError


@singledispatch
def tabulate(result: Any) -> Any:
    """A result as a DataFrame. The display layer registers how."""
    raise NotImplementedError


class Shown:
    """Shows itself as text in a terminal and as HTML in a notebook."""

    def __repr__(self) -> str:
        return render(self, "text")

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return {"text/plain": render(self, "text"), "text/html": render(self, "html")}


@dataclass
class Probe:
    """What was seen at one line, or at one `showgrad`."""

    label: str
    value: Any = None  # at the last visit: a scalar, or an array's shape, least and greatest entry
    norms: list[float | None] = field(default_factory=list)  # of the gradient at each visit, or None if there was none
    gradient: Any = None  # at the last visit
    constant: bool = True


@dataclass
class Details:
    """The parts of a `Gradients` that only its display and the other layers read."""

    values: dict[str, Any]
    tree: Tree
    skipped: dict[str, str] = field(default_factory=dict)  # path: reason
    title: str = ""
    lines: list[tuple[int, str, list[Probe]]] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    checked: dict[str, float] = field(default_factory=dict)  # path: relative difference from finite differences
    value_stderr: float | None = None
    deciding: Sequence[str] | None = None  # the parameters that move a decision, if that was looked into
    rerun: Sequence[str] = ()  # the earlier statements with which each run began
    units: Labels | None = None  # those of the result, if they are known
    output_units: dict[str, Labels] = field(default_factory=dict)  # the same for each of several outputs

    def __post_init__(self) -> None:
        self.values = {name: noted(value) for name, value in self.values.items()}


def noted(value: Any) -> Any:
    """A value to show beside its gradient, also after `W -= step`. A large array isn't worth the copy."""
    return value.copy() if hasattr(value, "__len__") and value.size <= 100_000 else value


class ByPath(Mapping[str, Any]):
    """A read-only mapping from leaf paths, which also answers to aliases, containers and the arrays themselves.

    What it gives has the labels of its leaf, or those that `relabel` makes of them. `_entries` has the plain arrays.
    """

    def __init__(
        self, entries: dict[str, Any], tree: Tree, skipped: dict[str, str] | None = None, relabel: Relabel | None = None
    ) -> None:
        self._entries, self._tree, self._skipped, self._relabel = entries, tree, skipped or {}, relabel
        self._labelled: dict[str, str] = {name: name for name in entries if type(name) is Labelled}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key in self._entries:
            return self._dressed(key, self._entries[key])
        node = self._by_path(key) if isinstance(key, str) else self._by_identity(key)
        if node.leaf is not None and node.leaf not in self._entries:
            raise KeyError(f"{node.leaf} was skipped: {self._skipped.get(node.leaf, 'it is not a parameter')}")
        return node.build(self._entries.get, dress=self._dressed)

    def _dressed(self, name: str, value: Any) -> Any:
        return labelled(self._labelled.get(name, name), value, self._relabel)

    def _by_path(self, text: str) -> Tree:
        try:
            path = paths.parse(text)
        except DiffmagicError as error:
            raise KeyError(str(error)) from None
        node = self._tree.find(path)
        if node is None:
            reason = self._skipped.get(paths.spell(path))
            known = f"the parameters are {listed(list(self._entries), 8)}"
            raise KeyError(f"{text} was skipped: {reason}" if reason else f"{text} is not a parameter; {known}")
        return node

    def _by_identity(self, value: Any) -> Tree:
        nodes = list(self._tree.nodes())
        if all(node.value is not value for node in nodes):
            value = getattr(value, "_value", value)  # a tracer's
        if isinstance(value, numbers.Number):
            names = [n.leaf for n in nodes if n.leaf and type(n.value) is type(value) and n.value == value] or ["name"]
            raise KeyError(f'a scalar has no identity, so give its name in quotes, as in grads["{names[0]}"]')
        for node in nodes:
            if node.value is value:
                return node
        raise KeyError(
            "this object was not a parameter of that run. If its name has been rebound since, give the name "
            f"in quotes; the parameters are {listed(list(self._entries), 8)}"
        )


class Gradients(Shown, ByPath):
    """The gradient of each parameter, by path: an array or a number like the parameter, or None.

    `grads["bs[2]"]`, `grads["bs[-1]"]` and `grads[bs[2]]` are the same, and `grads["bs"]` has the container's
    structure. `value` is the loss, and `findings` explains each gradient that is missing, zero or not finite.
    A gradient has its parameter's labels or mask, and for a quantity the loss's unit over the parameter's.
    For an estimate, `stderr` holds the standard errors by path.
    """

    __eq__: Callable[..., bool] = object.__eq__
    __hash__: Callable[..., int] = object.__hash__

    def __init__(
        self,
        entries: dict[str, Any],
        value: Any,
        findings: list[Finding],
        details: Details,
        stderr: dict[str, Any] | None = None,
    ) -> None:
        slope = as_slope(details.units)
        super().__init__(entries, details.tree, details.skipped, slope)
        self.value = value
        self.findings = tuple(sorted(findings, key=lambda finding: finding.severity != "warning"))
        self.stderr = ByPath(stderr or dict.fromkeys(entries), details.tree, details.skipped, slope)
        self._details = details
        # With several outputs: the same for their entries as one vector, and what takes each one's rows from that.
        self._joined: Gradients | None = None
        self._outputs: dict[str, Callable[[Any], Any]] = {}

    def _with(self, findings: list[Finding]) -> "Gradients":
        return Gradients(self._entries, self.value, [*self.findings, *findings], self._details, self.stderr._entries)

    def plot(self) -> Any:
        """Draw the gradients with Matplotlib, and return the figure."""
        return draw(self if self._joined is None else self._joined)


@dataclass(repr=False)
class Listing(Shown):
    """The declared parameters, for `%params`."""

    values: dict[str, Any]
    skipped: dict[str, str]


@dataclass(repr=False)
class Remarks(Shown):
    """Findings on their own."""

    findings: tuple[Finding, ...]


@dataclass(repr=False)
class Progress(Shown):
    """How far a long job has come."""

    label: str
    done: int
    total: int | None
    history: list[float] = field(default_factory=list)


@dataclass(repr=False, eq=False)
class Fit(Shown):
    """The outcome of `%%fit`.

    `params` and `stderr` go by path. `covariance` and `correlation` are matrices over all entries, in the order of the
    table, and are None when there are no standard errors. `value` is the best loss and `history` the loss at each
    step. Least squares also gives `residuals`, in units of any known noise, with `chi2`, `dof`, `aic` and `bic`.
    """

    params: ByPath
    stderr: ByPath
    correlation: Any
    value: float
    history: list[float]
    converged: bool
    findings: tuple[Finding, ...]
    _start: dict[str, Any]
    _summary: str
    _labels: list[str]
    _marks: dict[str, dict[str, Any]]  # for a kind of finding and a leaf, a mask of the entries that it is about
    _notes: list[str]
    covariance: Any = None
    residuals: Any = None
    dof: int | None = None
    chi2: float | None = None
    aic: float | None = None
    bic: float | None = None
    _noise: float | None = None  # the standard deviation of `residuals`
    _constraints: Sequence[tuple[str, ...]] = ()  # each with its slack and multiplier, as text
    _validation: Sequence[tuple[int, float]] = ()  # steps, with the loss of --validate
    _rerun: Sequence[str] = ()
    _announced: tuple[Finding, ...] = ()  # the findings that were shown before the fit began
    _undo: Callable[[], None] = field(default_factory=lambda: _without_cell)
    _interval: Callable[[str, float], Any] = field(default_factory=lambda: _without_cell)

    def undo(self) -> None:
        """Give the parameters the values that they had before the fit."""
        self._undo()

    def interval(self, path: str, level: float = 0.95) -> tuple[Any, Any]:
        """The low and high ends of a parameter's confidence interval, by profile likelihood. The cell runs again."""
        if not 0 < level < 1:
            raise DiffmagicError(f"level must lie between 0 and 1, such as 0.95, but it is {level}.")
        low, high = self._interval(path, level)
        return low, high

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each entry: its `start`, `value` and `stderr`."""
        return tabulate(self)

    def __copy__(self) -> "Fit":
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        return stored.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields, tree = stored.fields_from(state), stored.tree_of(state["params"])
        params, stderr = (
            ByPath(stored.leaves_from(state[key]), tree, state["skipped"]) for key in ("params", "stderr")
        )
        vars(self).update(vars(Fit(params, stderr, **fields)))

    def plot(self) -> Any:
        """Draw the loss at each step, and any residuals and correlations. Returns the Matplotlib figure."""
        return draw(self)


def _without_cell(*_: object) -> Any:
    raise DiffmagicError("This fit was pickled, which keeps its results but not its cell. Run the fit again for that.")
