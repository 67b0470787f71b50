"""From the magic's line to the flat inputs, with their standard uncertainties and correlations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters, is_container
from diffmagic.core import device
from diffmagic.core.values import is_array
from diffmagic.model import paths, tree
from diffmagic.model.findings import DiffmagicError, Finding, listed
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import PLAIN, Table, aligned, is_dataset
from diffmagic.model.paths import Path
from diffmagic.model.results import Fit
from diffmagic.model.tree import Tree
from diffmagic.run.flattening import Flattening
from diffmagic.uncertainty import fits
from diffmagic.uncertainty.correlations import Correlations
from diffmagic.uncertainty.expressions import evaluated, numbers, unquoted


@dataclass
class Request:
    """The inputs as they were typed."""

    sigmas: Sequence[tuple[Path, str]] = ()
    correlations: Sequence[tuple[Sequence[Path], str]] = ()
    fit: str | None = None


class Inputs:
    """Reading a request changes nothing. `sigma` is infinite for an entry that a fit left undetermined."""

    def __init__(self, request: Request, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        fit = None if request.fit is None else fits.named(request.fit, namespace)
        named = [*(map(paths.parse, fit.params) if fit else ()), *(path for path, _ in request.sigmas)]
        self.declared = _outermost(named, namespace)
        self.parameters = Parameters(namespace, self.declared)
        self.layout = Flattening(self.parameters.values())
        if not self.layout.size:
            raise DiffmagicError(f"{listed(list(self.layout.spans))} has no entries, so nothing is uncertain.")
        self.value = self.layout.join(self.layout.values)
        self.sigma = np.zeros(self.layout.size)
        self.findings: list[Finding] = []
        self.spelled = {paths.spell(path) for path, _ in request.sigmas}
        self._depths = np.zeros(self.layout.size, int)  # of the path that gave each sigma: a longer one overrules it
        self._fitted = np.zeros(self.layout.size, bool)
        correlations = Correlations(self.layout.size, self.name)
        if fit is not None:
            self._take_fit(fit, str(request.fit), correlations)
        for path, text in sorted(request.sigmas, key=lambda given: -len(given[0])):
            self._take_sigma(path, unquoted(text))
        self.findings += _passed_over(self.parameters, [path for path, _ in request.sigmas])
        for group, text in request.correlations:
            what = f"The correlation of {','.join(map(paths.spell, group))}"
            given = numbers(evaluated(unquoted(text), namespace, what), what)
            correlations.state([self._entries(path) for path in group], given, what)
        self.correlation, self.root = correlations.matrix(), correlations.root()
        self.undetermined = np.isinf(self.sigma)
        self.known_sigma = np.where(self.undetermined, 0, self.sigma)

    def name(self, entry: int) -> str:
        return self.layout.labels()[entry]

    def move(self, normals: np.ndarray) -> np.ndarray:
        """Independent numbers of unit variance as a move with the inputs' covariance."""
        return self.known_sigma * (self.root @ normals)

    def _take_fit(self, fit: Fit, text: str, correlations: Correlations) -> None:
        places: dict[str, int] = {}
        moved = []
        for name, fitted in fit.params._entries.items():
            entries, own = self._entries(paths.parse(name)).ravel(), Flattening({name: fitted})
            if len(entries) != own.size:
                raise DiffmagicError(f"{name} had {own.size} entries in {text}, and now has {len(entries)}. Fit again.")
            places.update(zip(own.labels(), entries, strict=True))
            self.sigma[entries] = np.inf
            moved += [] if np.array_equal(own.join(own.values), self.value[entries], equal_nan=True) else [name]
        if unknown := [label for label in fit._labels if label not in places]:
            raise DiffmagicError(f"{text} has a covariance for {listed(unknown)}, which is not in the notebook.")
        known, deviations, matrix = fits.determined(fit)
        entries = np.array([places[label] for label in fit._labels], int)[known]
        self.sigma[entries], self._fitted[entries] = deviations, True
        correlations.add_matrix(entries, matrix)
        self.findings += fits.doubts(fit, text, moved)

    def _take_sigma(self, path: Path, text: str) -> None:
        relative = text.endswith("%")
        given = evaluated(text.removesuffix("%"), self._namespace, f"The uncertainty of {paths.spell(path)}")
        for keys, leaf, entries, is_complex in self._parts(path):
            name = paths.spell((*path, *keys))
            depths = self._depths[entries]
            if np.all(depths > len(path)):
                continue
            labels = labels_at(leaf).of_change()
            if np.shape(self.layout.values[leaf]) != entries.shape[: entries.ndim - is_complex] and labels.unit is None:
                labels = PLAIN  # a part goes by position
            part = aligned(labels, _part_of(given, keys, name), f"The uncertainty of {name}", name)
            sigma = _shaped(part, entries.shape[: entries.ndim - is_complex], is_complex, name)
            if relative:
                sizes = np.nan_to_num(abs(self.value[entries]), posinf=0)
                sigma = sigma / 100 * (np.hypot(sizes[..., :1], sizes[..., 1:]) if is_complex else sizes)
            if self._fitted[entries].any():
                raise DiffmagicError(f"{name} has its uncertainty from the fit, so it can't be given another.")
            if np.any(depths == len(path)):
                raise DiffmagicError(f"The uncertainty of {name} is given twice, under this name or another.")
            self.sigma[entries] = np.where(depths > 0, self.sigma[entries], sigma)
            self._depths[entries] = np.maximum(depths, len(path))

    def _parts(self, path: Path) -> list[tuple[Path, str, np.ndarray, bool]]:
        """Each leaf or part of an array under a path: further keys, the leaf, flat entries, and if it is complex."""
        node: Tree | None = self.parameters.tree
        rest = list(path)
        while rest and node is not None and node.leaf is None:
            node = node.child(rest.pop(0))
        if node is None:
            known = listed(list(self.layout.spans), 8)
            raise DiffmagicError(f"{paths.spell(path)} is not an input: give it a SIGMA. The inputs are {known}.")
        found = []
        for keys, leaf in _leaves(node):
            span, value = self.layout.spans[leaf], self.layout.values[leaf]
            is_complex = bool(np.iscomplexobj(value))
            entries = np.arange(span.start, span.stop, 1 + is_complex).reshape(np.shape(value))
            try:
                if rest and isinstance(labels := labels_at(leaf), Table):
                    entries = labels.on(entries)
                for key in rest:
                    entries = entries[key]
                entries = np.asarray(entries)
            except (LookupError, TypeError, ValueError):
                raise DiffmagicError(
                    f"{leaf} has shape {np.shape(value)}, so {paths.spell(path)} is no part of it."
                ) from None
            found.append((keys, leaf, np.stack([entries, entries + 1], -1) if is_complex else entries, is_complex))
        return found

    def _entries(self, path: Path) -> np.ndarray:
        parts = [entries for _, _, entries, _ in self._parts(path)]
        return parts[0] if len(parts) == 1 else np.concatenate([entries.ravel() for entries in parts])

    def by_leaf(self) -> dict[str, tuple[Any, Any]]:
        """Each leaf's value and standard uncertainty, on the host."""
        found = {}
        for name, value in self.layout.values.items():
            sigma = self.sigma[self.layout.spans[name]].copy()
            sigma = sigma.view(complex) if np.iscomplexobj(value) else sigma
            found[name] = np.array(device.to_host(value)), sigma.reshape(np.shape(value))
        return found


def _outermost(named: Sequence[Path], namespace: dict[str, Any]) -> list[Path]:
    """Without the parts of arrays that are inputs as a whole, since leaves can't overlap."""
    declared: list[Path] = []
    for path in named:
        outer = [other for other in named if len(other) < len(path) and path[: len(other)] == other]
        leaves = Parameters(namespace, outer[:1]).leaves
        within = any(is_array(leaf.value) and path[: len(leaf.path)] == leaf.path for leaf in leaves)
        declared += [] if within or path in declared else [path]
    return declared


def _passed_over(parameters: Parameters, named: Sequence[Path]) -> list[Finding]:
    """The numbers in a named container that did not become leaves, and so count as exact."""
    taken = {id(each) for leaf in parameters.leaves for each in (leaf.value, leaf.labelled)}
    pending = [(path, node.value) for path in named if (node := parameters.tree.find(path)) and node.leaf is None]
    names, seen = list(parameters.skipped), set()
    while pending:
        path, value = pending.pop()
        if is_container(value) and id(value) not in seen:
            seen.add(id(value))
            pending += [((*path, key), item) for key, item in tree.slots(value)]
        elif hasattr(type(value), "__array__") and not (
            isinstance(value, np.ndarray | np.generic) or is_dataset(value)
        ):
            names += [] if id(value) in taken or is_array(value) else [paths.spell(path)]
    if not names:
        return []
    message = f"the error leaves out {listed(list(dict.fromkeys(names)))}"
    label = "a container's whole-number attributes, its pandas tables and its arrays of unknown types count as exact"
    hint = f"name a whole number or a table, as in {names[0]}=SIGMA (0 if it is exact); make the rest plain arrays"
    return [Finding("skipped", "warning", (), message, hint, label)]


def _leaves(top: Tree) -> list[tuple[Path, str]]:
    found: dict[str, Path] = {}
    pending: list[tuple[Path, Tree]] = [((), top)]
    seen = set()
    while pending:
        keys, node = pending.pop()
        if node.leaf is not None:
            found.setdefault(node.leaf, keys)
        elif node not in seen:
            seen.add(node)
            pending += [((*keys, key), child) for key, child in reversed(node.children.items())]
    return [(keys, leaf) for leaf, keys in found.items()]


def _part_of(given: Any, keys: Path, name: str) -> Any:
    """One number serves a whole container. Anything else must have the container's structure."""
    for key in keys:
        if not (is_container(given) or is_dataset(given) or np.ndim(given)):
            break
        try:
            by_name = isinstance(key, paths.Attr) and isinstance(given, dict)
            given = given[key.name] if by_name else tree.get(given, key)
        except (LookupError, AttributeError, TypeError):
            raise DiffmagicError(
                f"The uncertainties have nothing for {name}. For a container, give one number, a percentage, or a "
                "container with the same structure."
            ) from None
    return given


def _shaped(given: Any, shape: tuple[int, ...], is_complex: bool, name: str) -> np.ndarray:
    """A real sigma of a complex input is that of each part. A complex one gives the two apart."""
    what = f"The uncertainty of {name}"
    sigma = numbers(given, what, "fiuc" if is_complex else "fiu")
    try:
        sigma = np.broadcast_to(sigma, shape)
    except ValueError:
        raise DiffmagicError(
            f"{what} has shape {sigma.shape}, but {name} has shape {shape}. Give one number, or one for each entry."
        ) from None
    if is_complex:
        sigma = np.stack([sigma.real, sigma.imag if np.iscomplexobj(sigma) else sigma], -1)
    if np.any(sigma < 0):
        raise DiffmagicError(f"{what} is negative ({sigma.min():g}), and a standard deviation can't be.")
    return sigma.astype(float)
