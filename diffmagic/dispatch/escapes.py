"""Traced values that leave the tape: as plain values, in text, in files or in figures; and finding them again."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from diffmagic.core import device
from diffmagic.core.adoption import adopt, bare, expose
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Kind, Value
from diffmagic.core.nests import Counterpart, nested_items
from diffmagic.core.op import Op, step_of
from diffmagic.core.packages import DISPLAYS, is_array_subclass
from diffmagic.core.positions import USER_FILES
from diffmagic.core.relocation import memory_of
from diffmagic.core.tape import Step, Tape, current_tape, open_tape
from diffmagic.core.threads import is_member, state
from diffmagic.core.values import Array, is_traced
from diffmagic.dispatch.registry import words
from diffmagic.model.tree import own_dict

FIGURES = words("matplotlib mpl_toolkits pylab seaborn")
_COMPUTING = tuple(f"matplotlib.{name}" for name in ("bezier", "colors", "mlab", "path", "transforms", "tri"))
_NUMBER = re.compile(r"(?<![\w.])(?:\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
SEARCH_DEPTH = 2
TEXT = Op("text", str)


@functools.lru_cache(256)
def opaque(name: str, kind: Kind) -> Op:
    return Op(name, _unrepeatable, kind=kind)


def _unrepeatable(*args: Any) -> None:
    """Foreign code is never run a second time."""


def escape(tape: Tape, name: str, sources: Sequence[Step], out: Value = None, why: str = "") -> Step:
    """Record that the values of `sources` went into `name`, which gave `out`."""
    return tape.add(opaque(name, Kind.ESCAPE), (why,), sources, out, any(step.live for step in sources))


def assume_used(tape: Tape, step: Step) -> None:
    """Note an escape whose result can't be watched, so that it counts as having reached the loss."""
    if step.live:
        tape.escapes.unwatched.append(step)
    else:
        step.mark_decision()


def report_held(array: Any, holder: str) -> None:
    """Report each parameter that an array looks into, where it is held by something that can't be traced."""
    tape = open_tape()
    memory = tape.workspace.owners.get(id(device.owner(array)))
    for guard in memory.guards.near(array) if memory is not None and memory.guards else ():
        why = "it was made from the parameter before this run, so make it inside the differentiated code"
        assume_used(tape, escape(tape, f"a {holder}", [guard.leaf], why=why))


def leak(value: Any, how: str) -> Any:
    """The plain value, for code that took it without passing the call hook."""
    step, tape = step_of(value), value._tape
    if step is not None:
        if state.leaks is not None:
            state.leaks.append(step)
        elif (library := _displaying()) in FIGURES:
            show(tape, [step])
        elif not library:
            assume_used(tape, escape(tape, how, [step]))
    return expose(value) if type(value) is Array and tape is current_tape() else value._value


def overhear(value: Any, shipped: bool = False) -> None:
    """Note that a thread outside the run has used a traced value, as a plain one."""
    tape, row = value._tape, value._memory.row if type(value) is Array else value._row
    if tape.running and not is_member(tape) and tape.is_live(row):
        tape.escapes.overheard[row] = shipped or tape.escapes.overheard.get(row, False)


def _displaying() -> str:
    """The display library that is running, if any."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame is not open_tape().locator.base and not USER_FILES[frame.f_code.co_filename]:
        if (library := frame.f_globals.get("__name__", "").partition(".")[0]) in DISPLAYS:
            return str(library)
        frame = frame.f_back
    return ""


def show(tape: Tape, sources: Sequence[Step | None] = ()) -> list[Step]:
    """Note that `sources` went into a figure. Gives a step for all that has, if anything has.

    Artists share their data through limits, layouts and colour scales, so any number read back may depend on it all.
    """
    shown = [tape.escapes.marked["figures"][1]] if "figures" in tape.escapes.marked else []
    if live := [step for step in sources if step is not None and step.live]:
        shown = [tape.add(TEXT, (), [*shown, *live], None, True)]
        tape.escapes.marked["figures"] = (None, shown[0])
    return shown


def saved(tape: Tape, library: str, sources: list[Step]) -> list[Step]:
    """Note that `sources` went into a library that keeps data in files. Gives a step for all that has."""
    earlier = [tape.escapes.marked["store", library][1]] if ("store", library) in tape.escapes.marked else []
    if live := [step for step in sources if step.live]:
        earlier = [tape.add(TEXT, (), [*earlier, *live], None, True)]
        tape.escapes.marked["store", library] = (None, earlier[0])
    return [*earlier, *(step for step in sources if not step.live)]


def is_figures(tape: Tape, module: str, holder: object) -> bool:
    """Whether code or an object from `module` can see figures. A box or a transform can if it came from one."""
    if module.startswith(_COMPUTING):
        return id(holder) in tape.escapes.marked and tape.escapes.marked[id(holder)][1] is None
    return module.partition(".")[0] in FIGURES


def as_text(text: str, values: object) -> str:
    """Remember the numbers in text made from traced values, in case they are parsed back."""
    tape = current_tape()
    if tape is None:
        return text
    steps = filter(None, map(step_of, nested_items(values)))
    sources = [step for step in steps if step.live or tape.policy.departs()]
    if sources:
        step = remember_numbers(tape, text, sources)
        if tape.policy.compiling and not _displaying():
            tape.escapes.texts.append((text, step))
    return text


def note_shown(tape: Tape, values: object) -> None:
    """Text that is part of what is printed or plotted is taken to steer nothing."""
    if tape.escapes.texts:
        shown = [each for each in _strings(values) if isinstance(each, str)]
        tape.escapes.texts = [
            (text, step) for text, step in tape.escapes.texts if not any(text in each for each in shown)
        ]


def remember_numbers(tape: Tape, text: str, sources: Sequence[Step]) -> Step:
    step = tape.add(TEXT, (), sources, None, any(source.live for source in sources))
    for number in _NUMBER.findall(text + " " + text.replace(",", "")):
        tape.escapes.marked["number", number] = (None, step)
    return step


def marks_on(tape: Tape, value: Any) -> list[Step]:
    """The steps that a foreign object, a piece of text or a file was made from."""
    if not tape.escapes.marked:
        return []
    keys: list[Any] = [id(value)]
    if id(value) in tape.escapes.marked and tape.escapes.marked[id(value)][1] is None:  # part of a figure
        keys = ["figures"] if hasattr(type(value), "__array__") else []
    if issubclass(type(value), str | os.PathLike):
        text = os.fspath(value)
        keys = [("file", os.path.abspath(text)), *(("number", number) for number in _NUMBER.findall(str(text)))]
    return list({tape.escapes.marked[key][1]: None for key in keys if key in tape.escapes.marked})


def contents(value: object, depth: int) -> Iterator[Any]:
    """The items in a nest, and in the attributes of the objects among them."""
    for item in nested_items(value):
        yield item
        if depth and not is_traced(item) and not issubclass(type(item), ModuleType | FunctionType | Counterpart | type):
            attributes = own_dict(item)
            if type(item).__module__.partition(".")[0] not in DISPLAYS:
                yield from contents(attributes, depth - 1)


def _strings(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if issubclass(type(item), str | bytes):
            yield item
        elif issubclass(type(item), list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            base: Any = list if isinstance(item, list) else tuple  # a subclass's own methods must not run here
            pending.extend(dict.values(item) if isinstance(item, dict) else base.__iter__(item))


def gather(tape: Tape, values: object, depth: int = SEARCH_DEPTH) -> tuple[list[Step], list[Array]]:
    """The steps that foreign code could read from `values`, and the arrays that it could write to."""
    sources: list[Any] = []
    arrays: list[Array] = []
    for item in contents(values, depth):
        if is_array_subclass(type(item)):
            sources += marks_on(tape, item)
            item = bare(item)
        if type(item) in MODULES and memory_of(tape, item) is not None:
            item = adopt(item)
        if not is_traced(item):
            sources += marks_on(tape, item)
            continue
        sources.append(step_of(item))
        if type(item) is Array and item._tape is tape:
            arrays.append(item)
    if tape.escapes.marked:
        for text in _strings(values):
            sources += marks_on(tape, text)
    return [step for step in dict.fromkeys(sources) if step is not None], arrays
