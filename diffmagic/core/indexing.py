"""Reading and writing entries of traced arrays. A write goes into the real memory and logs what it overwrote."""

import operator
from typing import Any

import numpy as np

from diffmagic.core import device, machine, scalars
from diffmagic.core.adoption import adopt
from diffmagic.core.deferred import out_of_range
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.forms import SCALAR_LIKES, Key, Value, like
from diffmagic.core.layout import Layout, path_of
from diffmagic.core.nests import Counterpart, plain
from diffmagic.core.op import (
    DATA,
    WRITE,
    asarray,
    decide,
    fresh,
    is_bulky,
    is_large,
    is_live,
    placed,
    read,
    row_of,
    size_of,
    source,
)
from diffmagic.core.packages import is_followed
from diffmagic.core.refusals import check_distinct, check_fit, protect, refuse_unfollowed
from diffmagic.core.selections import note_selection, selector
from diffmagic.core.tape import Tape, Write, current_tape, type_of_number
from diffmagic.core.threads import is_member, with_turn
from diffmagic.core.values import STALE, Array, Memory, Scalar, copied, number, view, wrap_row

_BASIC = {int, type(None), type(Ellipsis), *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
_LONGEST_PATH = 3
_MODULES, _NUMPY, _POSITIVE = MODULES, type_of_number(np.float64(0)), scalars.CODES[np.positive]


def is_basic(key: Key) -> bool:
    """Whether indexing with `key` gives a view or one entry, and nothing in the key can change."""
    if type(key) is not tuple:
        return _is_basic_part(key)
    for part in key:  # noqa: SIM110  (compiled, a loop is quicker)
        if not _is_basic_part(part):
            return False
    return True


def _is_basic_part(part: Key) -> bool:
    if type(part) is not slice:
        return type(part) in _BASIC
    cut = part
    return type(cut.start) in _BASIC and type(cut.stop) in _BASIC and type(cut.step) in _BASIC


def settle(key: Key) -> Key:
    """An index in plain values that later writes can't change."""
    return tuple(map(_settle_part, key)) if type(key) is tuple else _settle_part(key)


def _settle_part(key: Key) -> Key:
    if type(key) is slice:
        ends = [key.start, key.stop, key.step]
        return slice(*[operator.index(end) if hasattr(plain(end), "__index__") else plain(end) for end in ends])
    if isinstance(key, list | range | tuple):
        return decide(asarray(key)) if len(key) else np.zeros(0, np.intp)
    tape = current_tape()
    row, key = -1 if tape is None else tape.size, decide(key)
    decision = tape.step(tape.size - 1) if tape is not None and tape.size > row and not tape.shared else None
    if decision is not None and decision.out is not None:  # it has a copy already
        return decision.out
    key = copied(key) if type(key) in MODULES or np.ndim(key) == 0 else np.array(key)
    if decision is not None and decision.tape.policy.lean and is_bulky(key):
        decision.root = key  # the decision then knows the index, which can be computed again
    return key


def entries(target: Value, key: Key) -> Value:
    """A copy of `target[key]`."""
    found = target[key]
    return found.copy() if type(found) in MODULES and is_basic(key) else found


def _entry(array: Array, key: Key) -> int:
    """The number of the one entry that `key` picks, if a bare row can stand for it. Otherwise -1."""
    tape, memory = array._tape, array._memory
    if tape.policy.device is not None:
        return -1
    found = machine.entry_number(array._value, memory.root, key)
    if found >= 0 and memory.slot < tape.sealed_slots:
        memory.slot = len(tape.table)
        tape.table.append(memory.root)
        memory.count(tape)
    return found


def getitem(array: Array, key: Key) -> Value:
    tape, memory = array._tape, array._memory
    if tape is not current_tape():
        return array._value[plain(key)] if current_tape() is None else adopt(array)[key]
    if tape.waits():
        return with_turn(getitem, array, key)
    if array._version == -1:
        array._version = STALE
    entry = _entry(array, key) if memory.row >= 0 and not memory.mixed else -1
    if entry >= 0:
        value = machine.load(memory.root, entry)
        return number(tape, tape.entry_row(False, memory.row, -1, value, memory.slot, entry), value, _NUMPY)
    basic, mask = is_basic(key), -1
    if not basic:
        tape.between_steps()
        if tape.policy.lean and memory.row < 0 and is_bulky(array._value):
            activate(array)
        key, mask = _settled_for(array, key)
        basic = is_basic(key)
    out = array._value[key]
    if tape.policy.device is not None and basic and np.ndim(out) == 0 and key is not ...:
        out, basic = out.copy(), False  # CuPy's one entry is a view, where the NumPy cell expects a number
    if basic and type(out) in _MODULES:
        path = array._path
        return view(tape, memory, out, None if path is None or len(path) >= _LONGEST_PATH else path + (key,))
    row = source(array)
    if row < 0:
        return fresh(out)
    if not basic:
        tape.bytes += size_of(key) + (0 if is_large(out) else out.nbytes)
    row = read(array, row, key, out)
    if mask >= 0:
        note_selection(tape, row, mask, len(out))
    return wrap_row(tape, out, row)


def _settled_for(array: Array, key: Key) -> tuple[Key, int]:
    """The key, and the row of a computed mask that it stands for, or -1. What a mask selects is put on the tape."""
    tape = array._tape
    start, key = tape.size, settle(key)
    if tape.policy.device is not None and tape.policy.device is not np:
        check_bounds(tape, array._value.shape, key)
    mask = selector(tape, start, key) if tape.switching else -1
    if mask >= 0 and array._memory.row < 0 and array._value.dtype.kind in "fc":
        activate(array)
    return key, mask


def check_bounds(tape: Tape, shape: tuple[int, ...], key: Key) -> None:
    """CuPy wraps an array of indices around, where the NumPy cell would raise."""
    failed = out_of_range(shape, key)
    if failed is True:
        raise IndexError(f"an index is out of bounds for the shape {shape}")
    if failed is not None and failed is not False:
        position = tape.locator.position()
        tape.workspace.bounds.add(position, failed, position)


def activate(array: Array) -> None:
    """Give a memory of constants a row, so that what is read from it can be read again."""
    tape, memory = array._tape, array._memory
    if not memory.foreign:
        memory.row, memory.used = tape.record(DATA, 0, (), [], memory.root, like(memory.root), False).index, True
        memory.version += 1
        memory.count(tape)
        tape.workspace.pinned.update([] if memory.fresh else [memory])


def _write_entry(array: Array, key: Key, value: Value) -> bool:
    """Write one double as a bare row, unless there is anything to check first."""
    tape, memory = array._tape, array._memory
    if memory.guards is not None or memory.foreign:
        return False
    if not memory.fresh and not (memory.used and tape.workspace.backups is None):
        return False
    written, new = -1, 0.0
    if type(value) is Scalar:
        scalar = value
        if scalar._tape is not tape or not scalar._type:
            return False
        written, new = scalar._row, scalar._number
    elif memory.used and type_of_number(value):
        new = float(value)
    else:
        return False
    entry = _entry(array, key) if machine.is_writeable(array._value) and machine.size(memory.root) > 1 else -1
    if entry < 0:
        return False
    active = memory.row >= 0 or written >= 0 or (tape.policy.lean and is_bulky(memory.root))
    if active and written < 0:
        written = tape.row(_POSITIVE, -1, -1, new, _NUMPY, new, _NUMPY)
    row = tape.entry_row(True, memory.row, written, machine.load(memory.root, entry), memory.slot, entry)
    machine.store(memory.root, entry, new)
    if not active:
        tape.mark_passive(row)
    memory.row, memory.used = row if active else -1, True
    memory.version += 1
    return True


def setitem(destination: Value, key: Key, value: Value, add: bool = False) -> None:
    """`destination[key] = value`, or with `add`, `np.add.at(destination, key, value)`."""
    tape = current_tape()
    if tape is not None and tape.waits():
        return with_turn(setitem, destination, key, value, add)
    if type(value) is not Array and type(value) is not Scalar and _holds_entries(value):
        value = asarray(value)
    if type(destination) is not Array or destination._tape is not tape:
        destination = _joined(destination, value)
        if type(destination) is not Array:
            return store(destination, plain(key), plain(value), add)
    if add or destination._tape is not tape or not _write_entry(destination, key, value):
        _write(destination, key, value, add)
    return None


def _holds_entries(value: Value) -> bool:
    kind = type(value)
    if kind is float or kind is int or kind in _MODULES:
        return False
    return isinstance(value, (list, tuple, Counterpart)) or (is_followed(kind) and hasattr(kind, "__array__"))


def _write(array: Array, key: Key, value: Value, add: bool) -> None:
    tape, memory, target = array._tape, array._memory, array._value
    tape.between_steps()
    basic, mask = is_basic(key), -1
    if not basic:
        key, mask = _settled_for(array, key)
        basic = is_basic(key)
    shared = basic and not add and type(value) is Array and value._memory is memory
    if shared and ((array._path == () and value._path == (key,)) or _same_view(target[key], value._value)):
        return None  # the second half of `a[i:j] += b`
    if tape.policy.device is not None:
        value = placed(value)
        tape.policy.relocation.note_write(target)
    parent, raw = row_of(value, current_tape()), plain(value)
    if memory.guards is not None:
        protect(array, target[key] if basic and type(target[key]) in _MODULES else target, key)
    moving = tape.is_live(parent)
    if moving and (memory.foreign or getattr(raw, "dtype", None) is not target.dtype):
        check_fit(array, value)
    if not memory.fresh:
        back_up(tape, memory)
    won = None
    if not (basic or add) and (tape.policy.device is not None or moving):
        raw, won = winners(target, key, raw)
    if parent < 0 and not memory.used:
        return store(target, key, raw, add)
    region = target if key is ... else target[key]
    path = array._path if array._path is not None else path_of(array)
    if path and not add and type(path[0]) is Layout and path[0].repeats() and (moving or tape.is_live(memory.row)):
        check_distinct(array, region if basic else target)
    old = region.copy() if basic and type(region) in _MODULES else region
    constant = None if parent >= 0 else _written_constant(tape, value, raw)
    store(target, key, raw, add)
    whole = basic and not add and machine.size(old) == machine.size(memory.root) and old.dtype == memory.root.dtype
    before = -1 if whole else memory.row
    active = before >= 0 or parent >= 0 or (not whole and tape.policy.lean and is_bulky(memory.root))
    record = Write(target[...], key, old, constant, add, won)  # a view stays writeable, whatever becomes of `target`
    record.memory, record.whole = memory, whole
    if basic and machine.is_inexact(raw) and machine.is_inexact(region) and raw.ndim == region.ndim:
        record.view = region
    form = tape.like_at(memory.row) if memory.row >= 0 else like(memory.root)
    step = tape.record(WRITE, 0, (path, key), [before, parent], memory.root, form, moving or tape.is_live(before))
    step.options = record
    if mask >= 0:
        note_selection(tape, step.index, mask, len(old))
        memory.read = True
    tape.bytes += machine.nbytes(old) if basic else size_of((old, key, won))
    memory.count(tape)
    if not memory.used and not memory.fresh:
        tape.workspace.pinned.add(memory)
    if not active:
        tape.mark_passive(step.index)
    memory.row, memory.used = step.index if active else -1, True
    memory.version += 1
    return None


def _written_constant(tape: Tape, value: Value, raw: Value) -> Value:
    """What a write keeps of a constant. That is the array itself, if later writes to it will be logged."""
    if type(value) is Array and value._value is raw and value._tape is tape and not value._memory.foreign:
        value._memory.used = True
        value._memory.count(tape)
        return raw
    if type(raw) in SCALAR_LIKES:
        return raw
    copy = module_of(raw).array(raw)
    tape.bytes += copy.nbytes
    return copy


def store(target: Value, key: Key, value: Value, add: bool) -> None:
    if add and not is_basic(key):
        device.add_at(target, key, value)
    elif add:
        target[key] += value
    else:
        target[key] = value


def _joined(array: Value, value: Value) -> Value:
    """The wrapped form of a target that isn't on the present tape, if a write to it has to be logged."""
    tape = current_tape()
    if type(array) is Array:
        return array if tape is None and is_member(array._tape) else adopt(array._value)
    if tape is None or type(array) not in MODULES or id(device.owner(array)) in tape.workspace.owners:
        return adopt(array)
    if is_live(value) and array.dtype != object:
        refuse_unfollowed(tape, value)
    return array


def back_up(tape: Tape, memory: Memory) -> None:
    """Before the first write to memory from outside the run, keep a copy if the run is to be taken back."""
    if tape.workspace.backups is not None and not memory.fresh and device.writeable(memory.root):
        tape.workspace.backups.append((memory.root, memory.root.copy()))
        tape.workspace.pinned.add(memory)
        memory.fresh = True


def log_overwrite(tape: Tape, target: Value, key: Key) -> None:
    """Have the backward pass restore `target[key]` to what it is now. The entries' gradient is not affected."""
    step = tape.add(WRITE, ((), key), (None, None), None, False, Write(target, key, entries(target, key)))
    tape.mark_passive(step.index)


def _same_view(a: Value, b: Value) -> bool:
    if type(a) is not type(b) or a.shape != b.shape or a.strides != b.strides or a.dtype != b.dtype:
        return False
    return machine.address(a) == machine.address(b)


def winners(target: Value, key: Key, value: Value) -> tuple[Any, Any]:
    """With repeated indices, only one entry of the value lands in each place. Returns the value, and which."""
    parts = key if type(key) is tuple else (key,)
    if not any(type(part) in MODULES and part.dtype.kind != "b" and part.size > 1 for part in parts):
        return value, None
    module = module_of(target)
    scratch = module.empty(target.shape, np.intp if module is np else float)  # only the indexed entries are touched
    shape = scratch[key].shape
    numbers = module.arange(int(np.prod(shape))).reshape(shape)
    if module is np:
        scratch[key] = numbers
        last = scratch[key]
    else:  # the device would pick any winner, so pick the last as NumPy does
        scratch[key] = 0
        module.maximum.at(scratch, key, numbers.astype(float))
        last = scratch[key].astype(np.intp)
        value = module.broadcast_to(module.asarray(value), shape).ravel()[last]
    return value, last == numbers
