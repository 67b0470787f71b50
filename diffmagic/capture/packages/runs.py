"""What one run has done to packages, and the code that it has swapped."""

from types import CodeType, FunctionType
from typing import Any

from diffmagic.capture.code.rewrite import original
from diffmagic.capture.packages import gates
from diffmagic.capture.packages.journal import Holders
from diffmagic.capture.packages.unwrapping import Unwrapping
from diffmagic.core.adoption import ADAPTERS
from diffmagic.core.forms import Function
from diffmagic.core.nests import plain
from diffmagic.core.packages import is_followed
from diffmagic.core.values import Memory
from diffmagic.dispatch.effects import at_end, once_a_run


class Run:
    def __init__(self) -> None:
        self.classes: set[type] = set()  # those that are gated
        self.codes: dict[FunctionType, CodeType] = {}  # of the gated functions
        self.changed = Holders()  # they may hold tracers
        self.large = Holders()  # arguments that are too large to search
        self.written: set[Memory] = set()  # arrays from outside that followed code has written to
        self.stateful: set[str] = set()  # packages with a moving value in an array of their own
        at_end(self._end)

    def _end(self) -> None:
        for function, code in self.codes.items():
            function.__code__ = code
        unwrapping = Unwrapping(plain)
        for holder, _ in self.changed.entries.values():
            unwrapping.open(holder)


this_run = once_a_run(Run)


def prepare(kind: type) -> None:
    """Have the operators and properties of a class followed, for the rest of the run."""
    run = this_run()
    if kind in run.classes:
        return
    run.classes.add(kind)
    for cls in (*kind.__mro__, *type(kind).__mro__):
        if is_followed(cls) and (cls is kind or cls not in run.classes):
            for function in gates.implicit_functions(cls):
                prepare_function(function)
            for member in list(vars(cls).values()):
                if is_followed(type(member)) and hasattr(type(member), "__get__"):
                    prepare(type(member))
    if (ready := ADAPTERS[kind].prepare) is not None:
        ready(kind)


def prepare_function(function: FunctionType) -> None:
    """Have a function followed even if code without hooks calls it."""
    if original(function.__code__) is None:
        gate = gates.gate(function)
        this_run().codes[function], function.__code__ = function.__code__, gate


def as_written(func: Function) -> Function:
    """A function without its gate."""
    code = original(func.__code__) if type(func) is FunctionType else None
    return func if code is None else with_code(func, code)


def with_code(function: Any, code: CodeType) -> Function:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
