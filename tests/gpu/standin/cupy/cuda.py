"""The little of `cupy.cuda` that array programs use."""

from types import SimpleNamespace

from cupy._machine import CUDARuntimeError, OutOfMemoryError, machine


def _count():
    machine.allocate(0)
    return 1


class Device:
    def __init__(self, device=None):
        self.id = _count() - 1

    def __eq__(self, other):
        return type(other) is Device

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def synchronize(self):
        machine.transfer("download")


class Stream:
    __enter__, __exit__, synchronize = Device.__enter__, Device.__exit__, Device.synchronize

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
