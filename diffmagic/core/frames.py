"""A step's position as one whole number, which stands for an instruction and the calls that led to it."""

import bisect
from types import CodeType, FrameType

from diffmagic.core import machine
from diffmagic.core.positions import TRACED_FILES, Context

_MOST_CONTEXTS = 100_000  # past this, as in a wide recursion, the callers of new ones are left out


class Locator:
    """Gives each `Context` a range of numbers, one for each instruction. Zero is no position.

    Frames from `base` outwards are not the run's. Only the outermost of the user's frames is held, since holding one
    keeps its variables alive after it has returned.
    """

    def __init__(self, base: FrameType | None) -> None:
        self.base = base
        self._root: FrameType | None = None
        self._code: CodeType | None = None  # of the latest frame inside the root
        self._callers: list[tuple[CodeType, int]] = []  # the code and the instruction of each, out to the root
        self._root_start = self._start = 0  # where the ranges of those two frames begin
        self._end = 1
        self._contexts: list[Context | None] = [None]
        self._bounds = [0]
        self._known: dict[tuple[int, int], int] = {}
        self._latest: dict[int, tuple[CodeType, int]] = {}  # what each position called last

    def position(self) -> int:
        """That of the nearest frame of the user's or of a followed package."""
        frame = machine.frame()
        while frame is not None and frame is not self._root and frame is not self.base:
            code = machine.code_of(frame)
            if code is self._code and self._has_same_callers(frame):
                return self._start + machine.instruction(frame)
            if TRACED_FILES[code.co_filename]:
                return self._enter(frame) + machine.instruction(frame)
            frame = machine.caller(frame)
        return 0 if frame is None or frame is self.base else self._root_start + machine.instruction(frame)

    def _has_same_callers(self, innermost: FrameType) -> bool:
        frame: FrameType | None = innermost
        for known in self._callers:
            frame = None if frame is None else machine.caller(frame)
            if frame is None or machine.code_of(frame) is not known[0] or machine.instruction(frame) != known[1]:
                return False
        return frame is self._root

    def _enter(self, innermost: FrameType) -> int:
        """Where the range of a frame begins."""
        callers, root, count = [], innermost, 0
        frame = machine.caller(innermost)
        while frame is not None and frame is not self.base and root is not self._root:
            code = machine.code_of(frame)
            callers.append((code, machine.instruction(frame)))
            if frame is self._root or TRACED_FILES[code.co_filename]:
                root, count = frame, len(callers)
            frame = machine.caller(frame)
        del callers[count:]
        start = self._root_start if root is self._root else self._start_of(machine.code_of(root), 0)
        self._root_start, called_at = start, 0
        for k in range(count - 1, -1, -1):
            code, at = callers[k]
            if k == count - 1 or TRACED_FILES[code.co_filename]:
                called_at = (self._start_of(code, called_at) if called_at else start) + at
        if count:
            start = self._start = self._start_of(machine.code_of(innermost), called_at)
        self._code, self._callers = machine.code_of(innermost) if count else None, callers
        self._root = root  # last, since freeing the old one's variables may take steps
        return start

    def _start_of(self, code: CodeType, called_at: int) -> int:
        latest = self._latest.get(called_at)
        if latest is not None and latest[0] is code:
            return latest[1]
        key = id(code), called_at
        start = self._known.get(key)
        if start is None and called_at and (len(self._bounds) > _MOST_CONTEXTS or self._end > 2**30):
            return self._start_of(code, 0)
        if start is None:
            start = self._known[key] = self._end
            self._contexts.append(Context(code, *self.decode(called_at)))
            self._bounds.append(start)
            self._end += len(code.co_code) // 2
        self._latest[called_at] = code, start
        return start

    def decode(self, position: int) -> tuple[Context | None, int]:
        """The context of a position, and the offset in its code."""
        at = bisect.bisect(self._bounds, position) - 1
        return self._contexts[at], 2 * (position - self._bounds[at])

    def forget_frames(self) -> None:
        self.base = self._root = None
