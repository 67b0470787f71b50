"""Checks of values on a device. Looking at each would stall it, so they are gathered, and read together later."""

from typing import Any, NamedTuple

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Key, Value


class Check(NamedTuple):
    failed: Value  # a flag on the device
    subject: Any  # what to blame: the first that was checked at this position


class Checks:
    def __init__(self) -> None:
        self._by_position: dict[int, Check] = {}

    def __bool__(self) -> bool:
        return bool(self._by_position)

    def add(self, position: int, failed: Value, subject: object) -> None:
        known = self._by_position.get(position)
        self._by_position[position] = (
            Check(failed, subject) if known is None else Check(known.failed | failed, known.subject)
        )

    def failures(self) -> list[Any]:
        """The subjects of those that failed. This waits for the device once."""
        checks = list(self._by_position.values())
        flags = device.fetch([check.failed for check in checks]) if checks else []
        return [check.subject for check, failed in zip(checks, flags, strict=True) if failed]


def out_of_range(shape: tuple[int, ...], key: Key) -> Value:
    """Whether an array of indices in `key` is out of bounds, as a flag on its device. None if there is none."""
    parts = key if type(key) is tuple else (key,)
    masks = [type(part) in device.MODULES and part.dtype.kind == "b" for part in parts]
    spans = [
        part.ndim if mask else part is not None and part is not ... for part, mask in zip(parts, masks, strict=True)
    ]
    axis, failed = 0, None
    for part, mask, span in zip(parts, masks, spans, strict=True):
        if type(part) in device.MODULES and not mask and axis < len(shape):
            beyond = ((part >= shape[axis]) | (part < -shape[axis] if part.dtype.kind == "i" else False)).any()
            failed = beyond if failed is None else failed | beyond
        axis += len(shape) - sum(spans) if part is ... else span
    return failed if failed is None or device.module_of(failed) is not np else bool(failed)
