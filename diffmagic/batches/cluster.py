"""Running tasks on a `dask.distributed` cluster. The cell travels once, and then only its parameters."""

import hashlib
import itertools
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import dask

from diffmagic.batches.shipping import pack, unpack
from diffmagic.capture.assign import assigned
from diffmagic.capture.recording import turn
from diffmagic.core.positions import raised_at
from diffmagic.core.values import copied, nested_items
from diffmagic.findings import DiffmagicError, Finding
from diffmagic.objective import Objective
from diffmagic.workers import Task, Workers

_QUEUED_PER_THREAD = 4
_loaded: dict[str, Objective] = {}  # on a worker: the latest cell. Unpacking one rebinds the methods of its classes.


class Cluster(Workers):
    remote = True

    def __init__(self, client: Any) -> None:
        self.client = client
        self._digest, self._packed = "", None
        self._reference: dict[str, Any] = {}
        self._held = False

    def _ship(self, objective: Objective, values: dict[str, Any]) -> None:
        """Send the cell if it, or anything but the parameters that it reads, has changed."""
        if self._held and objective.steady:
            return
        self._held = objective.steady
        if self._reference.keys() != values.keys():
            self._reference = values
        with turn(), assigned(objective.cell, objective.parameters(), self._reference):
            packed = pack(objective)
        digest = hashlib.blake2b(packed).hexdigest()
        if digest != self._digest or self._packed is None or self._packed.status != "finished":
            self._digest, self._packed = digest, self.client.scatter(packed, broadcast=True, hash=False)

    def map(self, task: Task, objective: Objective, items: Iterable[Any]) -> Iterator[Any]:
        values = {name: copied(v) for name, v in objective.parameters().values().items()}
        self._ship(objective, values)
        state = {"steady": objective.steady, "finish": objective.cell.finish, "values": values}
        shared = self.client.submit(_opened, _Sealed(state), pure=False)
        threads = max(1, sum(self.client.nthreads().values()))
        pending: deque[Any] = deque()
        items = iter(items)
        try:
            while True:
                for item in itertools.islice(items, _QUEUED_PER_THREAD * threads - len(pending)):
                    call = dask.delayed(_work)(
                        task,
                        self._digest,
                        self._packed,
                        shared,
                        _lazy(item),
                        dask_key_name=f"diffmagic-{uuid.uuid4().hex}",
                    )
                    pending.append(self.client.compute(call, optimize_graph=False))
                if not pending:
                    return
                result = pending[0].result()
                pending.popleft()
                yield result
        finally:
            if pending:
                self.client.cancel(list(pending))


class _Sealed:
    """Hides a value from Dask, which would search it for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _opened(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_opened, value))
    return value.value if isinstance(value, _Sealed) else value


def _lazy(item: Any) -> Any:
    """An item in which Dask sees only the delayed objects and futures."""
    if not any(type(part).__module__.startswith(("dask", "distributed")) for part in nested_items(item)):
        return _Sealed(item)
    return tuple(map(_lazy, item)) if isinstance(item, tuple | list) else item


def _work(task: Task, digest: str, packed: bytes, state: dict[str, Any], item: Any) -> Any:
    with turn():
        if digest not in _loaded:
            _loaded.clear()
            _loaded[digest] = unpack(packed)
        objective = _loaded[digest]
        objective.hold(state["steady"])
        objective.cell.finish = state["finish"]
        try:
            with assigned(objective.cell, objective.parameters(), state["values"]):
                return task(objective, _opened(item))
        except DiffmagicError:
            raise
        except Exception as error:
            message, hint = f"{type(error).__name__}: {error}", " ".join(getattr(error, "__notes__", ()))
            raise DiffmagicError(
                Finding("worker", "error", (), message, hint, "raised on a worker", raised_at(error))
            ) from None
