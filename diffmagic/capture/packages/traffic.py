"""Moving values that pass through text, files or compiled objects in the course of one followed call."""

import io
import itertools
import os
from types import FunctionType
from typing import Any

from diffmagic.capture.packages.failures import name_of
from diffmagic.capture.packages.journal import Journal
from diffmagic.capture.packages.search import traced_in
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import is_live
from diffmagic.core.packages import is_followed
from diffmagic.core.tape import Step, Tape
from diffmagic.core.values import Array
from diffmagic.dispatch.effects import steps_in
from diffmagic.dispatch.escapes import marks_on
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.marks import mark_holders


class Traffic:
    """Made before the call."""

    def __init__(self, tape: Tape, func: Function, given: tuple[Any, ...]) -> None:
        self._tape, self._func, self._given = tape, func, given
        self._unwatched, self._marks = len(tape.escapes.unwatched), len(tape.escapes.marked)
        self._paths = [(each, _stamp(each)) for each in given if issubclass(type(each), str | os.PathLike)]
        # Text or a file with a moving value in it may be parsed anywhere inside.
        self.texts = [step for path, _ in self._paths for step in marks_on(tape, path) if step.live]

    def settled(self, result: Any, journal: Journal) -> Any:
        """The call's result, marked if it may have come from values that the tape has lost sight of."""
        tape, name, swallowed = self._tape, name_of(self._func), self._swallowed()
        own = id(result) in map(id, self._given)
        saving = all(each is None or type(each) is str for each in (result if type(result) is list else [result]))
        files = [path for path, before in self._paths if (now := _stamp(path)) and (saving or now != before)]
        files += [each for each in self._given if issubclass(type(each), io.IOBase)]
        if files and (moving := self._moving()):
            mark_holders(tape, name, moving, files, False)  # that matters if they are read again
            if saving and not any(map(journal.has_changed, nested_items(self._given))):
                del tape.escapes.unwatched[self._unwatched :]
        elif self.texts and not files and (result is None or own):  # it may keep the text, and parse it later
            mark_holders(tape, name, self.texts, [each for each in self._given if is_followed(type(each))], False)
        if swallowed and not (saving or own or self._moves(result)):  # as from a cache on disk
            copy = nested_map(lambda item: plain(item).copy() if type(item) is Array else item, result)
            return call_foreign(answering(self._func, copy), (), {}, also=swallowed)
        return result

    def _moving(self) -> list[Step]:
        held = traced_in(self._tape, (self._given, None if type(self._func) is FunctionType else self._func))
        return [*steps_in((self._given, held)), *self._tape.escapes.unwatched[self._unwatched :]]

    def _swallowed(self) -> list[Step]:
        """What has gone into foreign objects since the call began."""
        marked = self._tape.escapes.marked
        recent = itertools.islice(reversed(marked.values()), len(marked) - self._marks)
        return [step for holder, step in recent if holder is not None and step is not None and step.live]

    def _moves(self, result: object) -> bool:
        return is_live((result, traced_in(self._tape, result)))


def _stamp(path: Any) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size
