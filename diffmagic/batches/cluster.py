"""Running tasks on a `dask.distributed` cluster. The cell travels once, and then only its parameters."""

import contextlib
import hashlib
import itertools
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import dask
from distributed import Future, KilledWorker

from diffmagic.capture.state.assign import assigned
from diffmagic.core.nests import nested_items
from diffmagic.core.positions import raised_at
from diffmagic.core.values import copied
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.run.objective import Objective
from diffmagic.run.recording import turn
from diffmagic.run.shipping import pack, unpack
from diffmagic.run.workers import Repeated, Task, Workers

_QUEUED_PER_THREAD = 4
_LOSSES = (CancelledError, KilledWorker)
_ATTEMPTS = 2  # for an item on its own
_PATIENCE = 120  # seconds to wait for a worker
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

    def map(self, task: Task, objective: Repeated, items: Iterable[Any]) -> Iterator[Any]:
        """Dask reruns the tasks of a worker that dies, but can't if the last copy of the cell died with it.

        It also blames all the tasks that a worker held. So after either, the outstanding items go one at a time.
        """
        values = {name: copied(v) for name, v in objective.parameters().values().items()}
        self._ship(objective, values)
        state = {"steady": objective.steady, "finish": objective.cell.finish, "values": values}
        shared = self.client.submit(_opened, _Sealed(state), pure=False)

        def submit(item: Any) -> Any:
            name = f"diffmagic-{uuid.uuid4().hex}"
            call = dask.delayed(_work)(task, self._digest, self._packed, shared, _lazy(item), dask_key_name=name)
            return self.client.compute(call, optimize_graph=False)

        def alone(item: Any) -> Any:
            nonlocal shared
            for _ in range(_ATTEMPTS):
                self._recover(objective, values, item)
                shared = self.client.submit(_opened, _Sealed(state), pure=False)
                pending.append((item, submit(item)))
                with contextlib.suppress(*_LOSSES):
                    return pending[-1][1].result()
            raise DiffmagicError(
                f"The worker died each time that it ran {objective.name_of(item)}. It may have run out of memory, or "
                "crashed in compiled code: see client.get_worker_logs(), make the work smaller, or drop --cluster."
            )

        threads = max(1, sum(self.client.nthreads().values()))
        pending: deque[tuple[Any, Any]] = deque()  # items, and their futures
        items = iter(items)
        try:
            while True:
                try:
                    for item in itertools.islice(items, _QUEUED_PER_THREAD * threads - len(pending)):
                        pending.append((item, None))
                        pending[-1] = item, submit(item)
                    if not pending:
                        return
                    result = pending[0][1].result()
                except _LOSSES:
                    for item in self._cancel(pending):
                        result = alone(item)
                        pending.clear()
                        yield result
                else:
                    pending.popleft()
                    yield result
        finally:
            self._cancel(pending)

    def _cancel(self, pending: deque[tuple[Any, Any]]) -> list[Any]:
        """Give up some tasks, and return their items."""
        if futures := [future for _, future in pending if future is not None]:
            self.client.cancel(futures)
        items = [item for item, _ in pending]
        pending.clear()
        return items

    def _recover(self, objective: Repeated, values: dict[str, Any], item: Any) -> None:
        """Wait for a worker, and send the cell again."""
        try:
            self.client.wait_for_workers(1, _PATIENCE)
        except TimeoutError:
            raise DiffmagicError(
                f"The cluster's workers died before {objective.name_of(item)} was done, and none came back within "
                f"{_PATIENCE} s. Start them again, or drop --cluster."
            ) from None
        if any(isinstance(part, Future) and part.status == "cancelled" for part in nested_items(item)):
            raise DiffmagicError(
                f"The data of {objective.name_of(item)} was cancelled, or lost with its workers. Scatter it again, or "
                "use dask.delayed or client.persist, whose results Dask can compute anew."
            )
        self._held, self._packed = False, None
        self._ship(objective, values)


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
