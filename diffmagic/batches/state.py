"""Telling whether a cell leaves something for its next batch, as a batch norm does with its running mean."""

import hashlib
import pickle
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.values import is_array
from diffmagic.model import tree


class State(NamedTuple):
    changes: bool = False
    matters: bool = False  # to the loss


class Contents(Walk):
    """A fingerprint of what the cell can read before it assigns it. Objects count by identity, so keep them alive."""

    def __init__(self, cell: Cell, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self._facts: dict[Any, Any] = {}
        self.reach_names(cell.namespace, tuple(set(cell.names) - cell.outputs - set(inputs)))
        for scope, (namespace, names) in self.scopes.items():
            self._facts |= {(scope, name): id(namespace[name]) for name in names if name in namespace}

    def convert(self, value: Any) -> Any:
        if is_array(value):
            self._facts[id(value)] = hashlib.blake2b(np.ravel(device.to_host(value), "K").view("u1").data).digest()
        else:
            self._facts[id(value)] = hashlib.blake2b(pickle.dumps(value)).digest()
        return value

    def holder(self, holder: Any) -> None:
        slots = [(None, holder.cell_contents)] if type(holder) is CellType else tree.slots(holder)
        self._facts[id(holder)] = [id(value) for _, value in slots]

    def other(self, value: Any) -> None:
        if isinstance(value, set):
            self._facts[id(value)] = set(value)

    def differs(self, later: "Contents") -> bool:
        return any(later._facts.get(key) != fact for key, fact in self._facts.items())
