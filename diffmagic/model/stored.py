"""A pickled `Fit`. Its state has a version, and holds no class of ours, so that those can move and change."""

import contextlib
import dataclasses
from typing import Any

from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError, Finding, Span
from diffmagic.model.labelled import Labelled
from diffmagic.model.labels import entries_of, kind_of
from diffmagic.model.tree import Tree, hashable

VERSION = 1
_AS_THEY_ARE = (
    *("correlation", "value", "history", "converged", "covariance", "residuals", "dof", "chi2", "aic", "bic"),
    *("_start", "_summary", "_labels", "_marks", "_notes", "_rerun", "_noise", "_constraints", "_validation"),
)


def state_of(fit: Any) -> dict[str, Any]:
    state = {name.lstrip("_"): getattr(fit, name) for name in _AS_THEY_ARE}
    state |= {"params": dict(fit.params), "stderr": dict(fit.stderr), "skipped": fit.params._skipped}
    findings = [dataclasses.astuple(dataclasses.replace(f, params=tuple(map(str, f.params)))) for f in fit.findings]
    return _with_plain_keys(state) | {"version": VERSION, "findings": findings}


def _with_plain_keys(entries: dict[str, Any]) -> dict[str, Any]:
    return {str(key): _with_plain_keys(value) if type(value) is dict else value for key, value in entries.items()}


def leaves_from(stored: dict[str, Any]) -> dict[str, Any]:
    """A value's labels go back to its path."""
    return dict(
        (Labelled.of(name, value), entries_of(value)) if kind_of(value) else (name, value)
        for name, value in stored.items()
    )


def fields_from(state: dict[str, Any]) -> dict[str, Any]:
    """Those of a `Fit`, but for `params` and `stderr`."""
    if state["version"] > VERSION:
        raise DiffmagicError("This fit was saved by a later diffmagic. Upgrade with: pip install -U diffmagic")
    findings = tuple(
        dataclasses.replace(Finding(*words), _spans=tuple(Span(*span) for span in spans))
        for *words, spans in state["findings"]
    )
    return {name: state[name.lstrip("_")] for name in _AS_THEY_ARE} | {"findings": findings}


def tree_of(leaves: dict[str, Any]) -> Tree:
    """The containers that some paths imply: lists, dicts and namespaces."""
    root = Tree(None)
    for name, value in leaves.items():
        with contextlib.suppress(DiffmagicError):  # a key that can't be spelled
            node = root
            for key in paths.parse(name):
                node.keys[hashable(key)] = key
                node = node.children.setdefault(hashable(key), Tree(None))
            node.value, node.leaf = value, name
    for node in root.nodes():
        if node.children and all(type(key) is int and 0 <= key < 2**16 for key in node.children):
            node.length = max(node.children) + 1
            node.value = [None] * node.length
    return root
