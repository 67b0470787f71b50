"""A line of progress that is updated in place, without widgets."""

import time
import uuid
from typing import Any

from diffmagic.model.results import Progress

_FIRST_AFTER, _EVERY = 1.0, 0.25  # seconds


class Meter:
    """Shows nothing for a short job, and nothing after any. It publishes directly, since repeats are silenced."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub if hasattr(shell, "kernel") else None
        self._due = time.monotonic() + _FIRST_AFTER
        self._id: str | None = None

    def __call__(self, progress: Progress) -> None:
        if self._publisher is not None and time.monotonic() >= self._due:
            self._publish(progress._repr_mimebundle_())
            self._due = time.monotonic() + _EVERY

    def _publish(self, bundle: dict[str, str]) -> None:
        shown, self._id = self._id is not None, self._id or uuid.uuid4().hex
        self._publisher.publish(bundle, transient={"display_id": self._id}, update=shown)  # type: ignore[union-attr]

    def close(self) -> None:
        if self._id is not None:
            self._publish({"text/plain": "", "text/html": ""})
        self._publisher = self._id = None
