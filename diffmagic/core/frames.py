"""A step's position as one whole number, which stands for an instruction and the calls that led to it."""

import bisect
from types import CodeType, FrameType

from diffmagic.core import machine
from diffmagic.core.positions import USER_FILES, Context

_MOST_CONTEXTS = 100_000  # past this, as in a wide recursion, the callers of new ones are left out


class Locator:
    """Gives each `Context` a range of numbers, one for each instruction. Zero is no position.

    Frames from `base` outwards are not the run's.
    """

    def __init__(self, base: FrameType | None) -> None:
        self.base = base
        self._frames: list[FrameType] = []  # the user's frames at the latest step, outermost first
        self._starts: list[int] = []  # and where the range of each begins
        self._frame: FrameType | None = None
        self._user: CodeType | None = None  # the latest code that was found to be the user's
        self._start, self._end = 0, 1
        self._contexts: list[Context | None] = [None]
        self._bounds = [0]
        self._known: dict[tuple[int, int], int] = {}
        self._latest: dict[int, tuple[CodeType, int]] = {}  # what each position called last

    def position(self) -> int:
        """That of the nearest user's frame."""
        frame = machine.frame()
        if frame is not self._frame:
            frame = self._users(frame)
            if frame is not None and frame is not self._frame:
                self._enter(frame)
        if frame is None:
            return 0
        return self._start + machine.instruction(frame)

    def _users(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and frame is not self.base:
            if frame is self._frame:
                return frame
            code = machine.code_of(frame)
            if code is self._user or USER_FILES[code.co_filename]:
                self._user = code
                return frame
            frame = machine.caller(frame)
        return None

    def _depth(self, frame: FrameType) -> int:
        """Where the frame is among the last few, or -1."""
        for depth in range(len(self._frames) - 1, max(len(self._frames) - 5, -1), -1):
            if self._frames[depth] is frame:
                return depth
        return -1

    def _enter(self, innermost: FrameType) -> int:
        new, depth = [], -1
        frame: FrameType | None = innermost
        while frame is not None:
            depth = self._depth(frame)
            if depth >= 0:
                break
            new.append(frame)
            frame = machine.caller(frame)
            if frame is not None and self._depth(frame) < 0:
                frame = self._users(frame)
        count = len(new)
        while len(self._frames) > depth + 1:
            new.append(self._frames.pop())  # kept to the end, since freeing its variables may take steps
            self._starts.pop()
        for k in range(count - 1, -1, -1):
            callee = new[k]
            called_at = self._starts[-1] + machine.instruction(self._frames[-1]) if self._frames else 0
            self._starts.append(self._start_of(machine.code_of(callee), called_at))
            self._frames.append(callee)
        self._frame, self._start = innermost, self._starts[-1]
        return count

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
        self.base = self._frame = None
        self._frames.clear()
        self._starts.clear()
