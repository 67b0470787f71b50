"""Reading and writing entries of traced arrays. A write goes into the real memory and logs what it overwrote."""

from typing import Any, NoReturn

import numpy as np

from diffmagic.core import device
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.layout import path_of
from diffmagic.core.op import (
    KEEP_BELOW,
    LEAF,
    READ,
    Op,
    asarray,
    decide,
    fresh,
    is_live,
    placed,
    size_of,
    source,
    step_of,
)
from diffmagic.core.tape import Step, Tape, ancestors, state
from diffmagic.core.threads import in_turn
from diffmagic.core.values import STALE, UNREAD, Array, Counterpart, Memory, adopt, copied, is_active, plain, view, wrap
from diffmagic.model.findings import Finding, MutationError, listed

_BASIC = frozenset(
    [int, slice, type(None), type(Ellipsis), *(np.dtype(code).type for code in np.typecodes["AllInteger"])]
)
_LONGEST_PATH = 3

WRITE = Op("write", lambda *_: None, structural=True)


class Write:
    """What a write replaced. Its step has `args` (path, key) and `parents` (the memory before, the value)."""

    __slots__ = ("add", "key", "old", "target", "value", "won")

    def __init__(self, target: Any, key: Any, old: Any, value: Any = None, add: bool = False, won: Any = None) -> None:
        self.target, self.key, self.old, self.value, self.add = target, key, old, value, add
        self.won = won  # where an index appears twice: the entries of the value that survive


def is_basic(key: Any) -> bool:
    """Whether indexing with `key` gives a view or one entry."""
    return type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key)))


def settle(key: Any) -> Any:
    """An index in plain values that later writes can't change."""
    if type(key) is tuple:
        return tuple(map(settle, key))
    if isinstance(key, list | range):
        return decide(asarray(key)) if len(key) else np.zeros(0, np.intp)
    key = decide(key)
    return copied(key) if type(key) in MODULES or np.ndim(key) == 0 else np.array(key)


def entries(target: Any, key: Any) -> Any:
    """A copy of `target[key]`."""
    found = target[key]
    return found.copy() if type(found) in MODULES and is_basic(key) else found


@in_turn
def getitem(array: Array, key: Any) -> Any:
    tape = array._tape
    if tape is not state.tape:
        return array._value[plain(key)] if state.tape is None else adopt(array)[key]
    basic = type(key) in _BASIC or is_basic(key)
    if not basic:
        key = settle(key)
        basic = is_basic(key)
    out, memory = array._value[key], array._memory
    if array._version == UNREAD:
        array._version = STALE
    if tape.device is not None and basic and np.ndim(out) == 0 and key is not ...:
        out, basic = out.copy(), False  # CuPy's one entry is a view, where the NumPy cell expects a number
    if basic and type(out) in MODULES:
        path = array._path
        return view(tape, memory, out, None if path is None or len(path) >= _LONGEST_PATH else (*path, key))
    step = source(array) if memory.guards else memory.step
    if step is None:
        return fresh(out)
    step = tape.add(READ, (path_of(array), key), (step,), out, step.live)
    if out.size >= KEEP_BELOW:
        step.out = None
    if not basic:
        tape.bytes += size_of((key, step.out))
    return wrap(tape, out, step)


@in_turn
def setitem(array: Any, key: Any, value: Any, add: bool = False) -> None:
    """`array[key] = value`, or with `add`, `np.add.at(array, key, value)`."""
    if type(value) is not Array and isinstance(value, list | tuple | Counterpart):
        value = asarray(value)
    if type(array) is not Array or array._tape is not state.tape:
        array = _joined(array, value)
        if type(array) is not Array:
            return _store(array, plain(key), plain(value), add)
    tape, memory, target = array._tape, array._memory, array._value
    basic = is_basic(key)
    if not basic:
        key = settle(key)
    shared = basic and not add and type(value) is Array and value._memory is memory
    if shared and ((array._path == () and value._path == (key,)) or _same_view(target[key], value._value)):
        return None  # the second half of `a[i:j] += b`
    if tape.device is not None:
        value = placed(value)
        tape.relocation.note_write(target)
    parent, raw = step_of(value), plain(value)
    if memory.guards:
        _protect(array, target[key] if basic and type(target[key]) in MODULES else target, key)
    if parent is not None and parent.live:
        _check_fit(array, value)
    back_up(tape, memory)
    won = None
    if not (basic or add) and (tape.device is not None or (parent is not None and parent.live)):
        raw, won = _winners(target, key, raw)
    if parent is None and not memory.used:
        return _store(target, key, raw, add)
    old = entries(target, key)
    _store(target, key, raw, add)
    whole = basic and not add and old.size == memory.root.size and old.dtype == memory.root.dtype
    before = None if whole else memory.step
    live = (before is not None and before.live) or (parent is not None and parent.live)
    record = Write(target, key, old, module_of(raw).array(raw) if tape.compiling and parent is None else None, add, won)
    step = tape.add(WRITE, (path_of(array), key), (before, parent), memory.root, live, record)
    tape.bytes += old.nbytes if basic else size_of((old, key, won))
    memory.count(tape)
    if not memory.used and not memory.fresh:
        tape.pinned.add(memory)
    memory.step = None if before is None and parent is None else step
    memory.used = True
    memory.version += 1
    return None


def _store(target: Any, key: Any, value: Any, add: bool) -> None:
    if add and not is_basic(key):
        device.add_at(target, key, value)
    elif add:
        target[key] += value
    else:
        target[key] = value


def _joined(array: Any, value: Any) -> Any:
    """The wrapped form of a target that isn't on the present tape, if a write to it has to be logged."""
    tape = state.tape
    if type(array) is Array:
        return array if tape is None and state.member and array._tape.running else adopt(array._value)
    if tape is None or type(array) not in MODULES or id(device.owner(array)) in tape.owners:
        return adopt(array)
    if is_live(value) and array.dtype != object:
        _refuse_unfollowed(tape, value)
    return array


def back_up(tape: Tape, memory: Memory) -> None:
    """Before the first write to memory from outside the run, keep a copy if the run is to be taken back."""
    if tape.backups is not None and not memory.fresh and device.writeable(memory.root):
        tape.backups.append((memory.root, memory.root.copy()))
        tape.pinned.add(memory)
        memory.fresh = True


def log_overwrite(tape: Tape, target: Any, key: Any) -> None:
    """Have the backward pass restore `target[key]` to what it is now. The entries' gradient is not affected."""
    tape.add(WRITE, ((), key), (None, None), None, False, Write(target, key, entries(target, key)))


def _same_view(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or a.shape != b.shape or a.strides != b.strides or a.dtype != b.dtype:
        return False
    return device.address(a) == device.address(b)


def _winners(target: Any, key: Any, value: Any) -> tuple[Any, Any]:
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
        winners = scratch[key]
    else:  # the device would pick any winner, so pick the last as NumPy does
        scratch[key] = 0
        module.maximum.at(scratch, key, numbers.astype(float))
        winners = scratch[key].astype(np.intp)
        value = module.broadcast_to(module.asarray(value), shape).ravel()[winners]
    return value, winners == numbers


def _protect(array: Array, region: Any, key: Any) -> None:
    """Refuse a write that would change a parameter."""
    for guard in array._memory.guards.near(region) if array._memory.guards else ():
        if guard.written or not device.overlap(guard.array, region):
            continue
        if region is array._value and not _touches(guard.array, region, key):
            continue
        if guard.tentative:
            guard.written = True
            continue
        alias = "" if array._value is guard.array else " through a view"
        hint = (
            f"work on a copy under a new name, as in work = {guard.name}.copy(), and write to that"
            f"; to update {guard.name} itself, do so outside the differentiated code"
        )
        message = f"this write would change the parameter {guard.name}{alias}"
        _refuse(array._tape, (guard.name,), message, "not written", hint)


def _touches(parameter: Any, target: Any, key: Any) -> bool:
    """Whether `target[key]` includes an entry of `parameter`."""

    def addresses(array: Any) -> Any:
        steps = [np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        return np.asarray(sum(np.ix_(*steps)) + device.address(array))

    if module_of(target) is not np or parameter.dtype != target.dtype:
        return True
    return bool(np.isin(addresses(target)[key], addresses(parameter)).any())


def _check_fit(array: Array, value: Any) -> None:
    """Refuse a write of a moving value that would be cut to fit, or be read where the tape can't see."""
    have, room = np.result_type(value._value), array._value.dtype
    if array._memory.foreign:
        _refuse_unfollowed(array._tape, value)
    if (have.kind == "c" and room.kind != "c") or (have.kind == "f" and room.kind not in "fc"):
        lost, dtype = ("imaginary part", "complex") if have.kind == "c" else ("fraction", "float")
        names = _parameters(value)
        message = f"this write would cut the {lost} off a value that depends on {listed(names)}"
        on_purpose = "take .real first" if have.kind == "c" else "apply np.trunc(...).astype(int) first"
        hint = f"create the array with dtype={dtype}; if the cut is meant, {on_purpose}"
        _refuse(array._tape, names, message, f"the array holds {room.name}", hint)


def _refuse_unfollowed(tape: Tape, value: Any) -> NoReturn:
    names = _parameters(value)
    message = f"a value that depends on {listed(names)} would land where it can't be followed"
    hint = "write into a copy made in the differentiated code: own = np.array(buffer)"
    _refuse(tape, names, message, "this array belongs to code that isn't traced", hint)


def _parameters(value: Any) -> tuple[str, ...]:
    steps: set[Step] = ancestors([step_of(value) if is_active(value) else step_of(asarray(value))])
    return tuple(sorted({step.args[0] for step in steps if step.op is LEAF}))


def _refuse(tape: Tape, names: tuple[str, ...], message: str, label: str, hint: str) -> NoReturn:
    tape.refuse(MutationError(Finding("mutation", "error", names, message, hint, label, tape.here())))
