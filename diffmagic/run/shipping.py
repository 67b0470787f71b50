"""Packing a copy of an objective: the cell, what it reaches, and the source of the notebook's functions."""

import io
import linecache
import marshal
import pickle
from collections import Counter
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

from diffmagic import compat
from diffmagic.capture.programs import Cell
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.limits import LIMITS
from diffmagic.core.positions import NAMERS
from diffmagic.model.findings import DiffmagicError
from diffmagic.run.objective import Objective

_labels: dict[str, tuple[str, int]] = {}  # on a worker: the names of the notebook's cells


class _Survey(Walk):
    def __init__(self, objective: Objective, alone: bool) -> None:
        super().__init__()
        self.files = {code.co_filename for code in objective.cell.codes}
        self.arrays: dict[int, Any] = {}
        (objective if alone else objective.cell).walk(self)

    def convert(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            self.arrays[id(value)] = value
        return value

    def function(self, function: FunctionType) -> None:
        self.files.add(function.__code__.co_filename)


class _Packer(cloudpickle.Pickler):
    """Keeps views attached to the arrays that they share memory with, which pickle would not."""

    def __init__(self, file: Any, shared: set[int], variables: dict[str, Any], alone: bool) -> None:
        super().__init__(file)
        self._shared, self._variables, self._alone = shared, variables, alone

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop the file's name
            # This format gives the same bytes each time, but lacks the slices that Python 3.14 has as constants.
            bare = value.replace(co_consts=(None,) * len(value.co_consts))
            return _code, (marshal.dumps(bare, 2), value.co_consts)
        if isinstance(value, Cell):
            anchor = eval("lambda: None", value.namespace)  # its globals become those of the notebook's functions
            state = {"finish": value.finish, "remarks": value.remarks}
            return (
                _cell,
                (value.maker(), value.source, value.filename, value.first_line, anchor, self._variables),
                state,
            )
        if type(value) is np.ndarray and (root := device.owner(value)) is not value and id(root) in self._shared:
            return _view, (root, device.address(value) - device.address(root), value.shape, value.strides, value.dtype)
        reduced = super().reducer_override(value)
        return compat.as_new_class(reduced) if self._alone and isinstance(value, type) else reduced


def _code(bare: bytes, constants: tuple[Any, ...]) -> CodeType:
    code: CodeType = marshal.loads(bare)
    return code.replace(co_consts=constants)


def _view(root: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, root.ravel("K"), offset, strides)


def _cell(maker: Any, source: str, filename: str, first_line: int, anchor: Any, variables: dict[str, Any]) -> Cell:
    anchor.__globals__.update(variables)
    cell: Cell = maker(source, filename, anchor.__globals__, first_line=first_line)
    return cell


def pack(objective: Objective, alone: bool = False) -> bytes:
    """A copy that is to stand `alone` has its own batches and classes, and obeys the limits of where it is unpacked."""
    if alone and not compat.CLASSES.holds:
        raise DiffmagicError(f"The cell can't be copied: {compat.CLASSES.why}.")
    cell, survey = objective.cell, _Survey(objective, alone)
    names = [*survey.scopes[id(cell.namespace)][1], *(path[0] for path in objective.declared or ())]
    variables = {name: cell.namespace[name] for name in names if name in cell.namespace and not name.startswith("__")}
    variables = {name: value for name, value in variables.items() if name not in objective.single().inputs}
    owners = {id(root): root for root in map(device.owner, survey.arrays.values())}
    counts = Counter(id(device.owner(array)) for array in survey.arrays.values())
    if alone:  # a library's object may look into a parameter too
        leaves = [device.owner(x) for x in objective.parameters().values().values() if type(x) is np.ndarray]
        owners |= {id(root): root for root in leaves}
        counts.update(2 * list(map(id, leaves)))
    shared = {
        key for key, root in owners.items() if counts[key] > 1 and (root.flags.c_contiguous or root.flags.f_contiguous)
    }
    sources = {
        file: (linecache.getlines(file), next(filter(None, (namer(file) for namer in NAMERS)), None))
        for file in sorted(survey.files)
    }
    packed = io.BytesIO()
    try:
        _Packer(packed, shared, variables, alone).dump((objective, sources, {} if alone else vars(LIMITS)))
    except Exception as error:
        culprits = [name for name, value in variables.items() if not callable(value) and not _packs(value)]
        culprits = culprits or [name for name, value in variables.items() if not _packs(value)]
        what = "copied" if alone else "sent to the workers"
        raise DiffmagicError(
            f"The cell reads {culprits[0] if culprits else 'something'}, which can't be {what}: {error}. "
            "Create it inside the cell, or keep it out of the loss."
        ) from None
    return packed.getvalue()


def _packs(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def unpack(packed: bytes) -> Objective:
    objective, sources, limits = pickle.loads(packed)
    vars(LIMITS).update(limits)
    for file, (lines, label) in sources.items():
        if label is not None or not linecache.getlines(file):
            linecache.cache[file] = (0, None, lines, file)
        if label is not None:
            _labels[file] = label
    if _labels.get not in NAMERS:
        NAMERS.append(_labels.get)
    return objective
