"""The imagined device: what it allows, what it counts, and the ways in which it can be told to behave."""

import collections
import contextlib
import json
from pathlib import Path

SNAPSHOT = json.loads(Path(__file__).with_name("snapshot.json").read_text())
ABSENT = object()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__("cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version")
        self.status = status


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")


class Machine:
    def __init__(self):
        self.counts = collections.Counter()  # of "upload" and "download". Each download waits for the device.
        self.driver = True
        self.largest = None  # if a number: a larger allocation, in bytes, is out of memory
        self.last_wins = False  # which of two writes to one entry survives
        self.garbage = False  # a failed factorisation gives finite numbers in place of NaN
        self.linalg = "ignore"
        self.capturing = False
        self.gpus, self.current = 1, 0  # how many there are, and the one that new arrays go to

    @contextlib.contextmanager
    def set(self, **settings):
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield self
        finally:
            vars(self).update(before)

    def transfer(self, direction):
        if self.capturing:
            raise RuntimeError("the current stream is capturing, so transfers are disallowed")
        self.counts[direction] += 1

    def library_call(self):
        if self.capturing:
            raise NotImplementedError("calling a CUDA library during stream capture is currently unsupported")

    def allocate(self, size):
        if not self.driver:
            raise CUDARuntimeError(35)
        if self.largest is not None and size > self.largest:
            raise OutOfMemoryError(size, 0)


machine = Machine()


def with_signature(name, signature, body, module):
    """A function that takes the snapshot's `signature`, and calls `body(positional, keywords)`.

    Arguments without a default are positional there, and those with one are keywords if they were given.
    """
    words = [word for word in signature[1:-1].split(", ") if word not in ("", "/")]
    star = next((i for i, word in enumerate(words) if word[0] == "*"), len(words))
    leading = [word for word in words[: star + 1] if word != "*" and "=" not in word and word[:2] != "**"]
    named = [word.removesuffix("=_") for word in words if word not in leading and word != "*"]
    keywords = ", ".join(word if word[0] == "*" else f"{word!r}: {word}" for word in named)
    scope = {"_": ABSENT, "_call": lambda args, kwargs: body(args, given(kwargs)), "__name__": module}
    source = f"def {name}{signature}: return _call([{', '.join(leading)}], {{{keywords}}})"
    exec(compile(source, __file__, "exec"), scope)
    return scope[name]


def given(keywords):
    return {key: value for key, value in keywords.items() if value is not ABSENT}
