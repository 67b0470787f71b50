"""The little of `cupy.cuda` that array programs use."""

from types import SimpleNamespace

from cupy._machine import CUDARuntimeError, OutOfMemoryError, machine


def _count():
    machine.allocate(0)
    return machine.gpus


class Device:
    def __init__(self, device=None):
        _count()
        self.id, self._before = machine.current if device is None else device, []

    def __eq__(self, other):
        return type(other) is Device and other.id == self.id

    def use(self):
        machine.current = self.id

    def __enter__(self):
        self._before.append(machine.current)
        self.use()
        return self

    def __exit__(self, *_):
        machine.current = self._before.pop()

    def synchronize(self):
        machine.transfer("download")


class Stream:
    synchronize = Device.synchronize

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __init__(self, non_blocking=False):
        pass

    def begin_capture(self):
        machine.capturing = True

    def end_capture(self):
        machine.capturing = False


Stream.null = Stream()


def get_current_stream():
    return Stream.null


def is_available():
    return machine.driver


memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError, getDeviceCount=_count, deviceSynchronize=Stream.null.synchronize
)
