"""Walking all that a piece of code can reach: globals, containers, attributes, closures, defaults and partials."""

import contextlib
import functools
from collections import defaultdict
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code.bytecode import is_checkpoint
from diffmagic.capture.code.recompile import nested
from diffmagic.capture.code.rewrite import is_rewritten, original
from diffmagic.capture.state.parameters import is_container
from diffmagic.core.adoption import ADAPTERS
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Value
from diffmagic.core.nests import ATOMS, Counterpart, rebuild
from diffmagic.core.packages import is_followed
from diffmagic.core.positions import USER_FILES, is_user_class, is_user_module
from diffmagic.core.threads import in_turn
from diffmagic.core.values import Array, Scalar
from diffmagic.dispatch.traits import within
from diffmagic.model import tree

_SKIPPED = ATOMS - {type}
INDIRECT = frozenset(["eval", "exec", "globals", "locals", "vars"])
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func", "pyfunc")


@functools.lru_cache(1024)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that code mentions."""
    return tuple({name: None for inner in nested(code) for name in inner.co_names})


class Walk:
    """Visits each thing once, and stores what `convert` gives in place of each array and traced value."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}
        self.scopes: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}  # each namespace, and the names read in it
        self.tuples: dict[int, tuple[Any, Any]] = {}  # each tuple seen, and what took its place
        self._pending: list[Any] = []
        self._modules: list[ModuleType] = []
        self._mentioned: dict[str, None] = {}

    def convert(self, value: object) -> Any:
        return value

    def convert_number(self, number: Scalar) -> Value:
        return self.convert(number)

    def function(self, function: FunctionType) -> None:
        """Called for each of the user's functions."""

    def checkpoint(self, function: FunctionType) -> None:
        """Called for each function that `autograd.checkpoint` has made."""

    def holder(self, holder: object) -> None:
        """Called for each mutable container, before anything in it is converted."""

    def other(self, value: object) -> None:
        """Called for each library object that is reached."""

    def opens(self, value: object) -> bool:
        """Whether to look into an object of SciPy or of a followed package, as into one of the user's."""
        return False

    def package_class(self, cls: type) -> None:
        """Called for each class of a followed package that is reached, or that a reached object or class has."""

    @in_turn
    def reach(self, value: object) -> Any:
        """Walk from `value`, and return what should take its place."""
        value = self._visit(value)
        self._drain()
        return value

    @in_turn
    def reach_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        self._names(namespace, names)
        self._drain()

    def _drain(self) -> None:
        while self._pending:
            self._expand(self._pending.pop())
            if not self._pending:  # any name that some code mentions could be a module's attribute
                for module in self._modules:
                    self._names(vars(module), tuple(self._mentioned))

    def _names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        done = self.scopes.setdefault(id(namespace), (namespace, {}))[1]
        if not INDIRECT.isdisjoint(names):  # the code can reach any variable by a name in text
            names = (*names, *(name for name, value in namespace.items() if type(value) in MODULES))
        for name in names:
            if name not in done:
                done[name] = self._mentioned[name] = None
                if name in namespace and not name.startswith("__"):
                    value = namespace[name]
                    new = self._visit(value)
                    if new is not value:
                        namespace[name] = new

    def _visit(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SKIPPED:
            return value
        if kind is Array or kind is Scalar or ADAPTERS[kind].adopt or issubclass(kind, Counterpart):
            return self.convert(value)
        if kind in MODULES and value.dtype != object:
            return self.convert(value)
        if issubclass(kind, tuple):
            return self.tuples[id(value)][1] if id(value) in self.tuples else self._tuple(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            self._pending.append(value)
        return value

    def _tuple(self, value: Any) -> Any:
        pending = [value]
        while pending:  # innermost first, without recursion
            last = pending[-1]
            inner = [x for x in tuple.__iter__(last) if issubclass(type(x), tuple) and not self._is_done(x)]
            pending += inner
            if not inner and not self._is_done(pending.pop()):
                self._visit(type(last))
                items = list(map(self._visit, tuple.__iter__(last)))
                same = all(a is b for a, b in zip(items, tuple.__iter__(last), strict=True))
                self.tuples[id(last)] = last, last if same else rebuild(last, items)
        return self.tuples[id(value)][1]

    def _is_done(self, value: object) -> bool:
        return id(value) in self.tuples

    def _expand(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._function(value)
        elif kind is MethodType:
            self._visit(value.__func__)
            self._visit(value.__self__)
        elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | type | None):
            self._visit(value.__self__)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, ModuleType):
            if is_user_module(value):
                self._modules.append(value)
        elif issubclass(kind, functools.partial):
            self._visit(value.func)
            self._visit(value.keywords)
            args = self._visit(value.args)
            if args is not value.args:
                value.__setstate__((value.func, args, value.keywords, value.__dict__))
        elif kind is np.ndarray:
            self._swap(value, list(np.ndenumerate(value)))
        elif is_container(value):
            self.holder(value)
            self._visit(kind)
            if issubclass(kind, defaultdict):
                self._visit(value.default_factory)
            items = value.values() if kind is dict else value if kind is list else None
            if items is not None and _SKIPPED.issuperset(map(type, items)):
                return
            if kind is list:
                self._swap_items(value)
            else:
                self._swap(value, tree.slots(value))
        else:
            self.other(value)
            if is_followed(kind):
                self.package_class(kind)
            if (is_followed(kind) or within(str(kind.__module__), "scipy")) and self.opens(value):
                self.holder(value)
                self._swap(value, tree.slots(value))
            own = tree.own_dict(value)
            for name in () if kind.__module__.partition(".")[0] == "numba" else _WRAPPED:  # decorators, descriptors
                inner = getattr(value, name, None) if kind in (property, staticmethod, classmethod) else own.get(name)
                if type(inner) is FunctionType:
                    self._visit(inner)

    def _swap(self, holder: object, slots: list[tuple[Any, Any]]) -> None:
        for key, value in slots:
            new = self._visit(value)
            if new is not value:
                tree.put(holder, key, new)

    def _swap_items(self, items: list[Any]) -> None:
        """A list may hold a number for each turn of a long loop."""
        convert, visit = self.convert_number, self._visit
        for i, item in enumerate(items):
            new = convert(item) if type(item) is Scalar else visit(item)
            if new is not item:
                items[i] = new

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            if is_user_class(base):
                if base is cls:
                    self._swap(
                        cls, [(tree.Attr(name), value) for name, value in vars(cls).items() if name not in _OPAQUE]
                    )
                else:
                    self._visit(base)
            elif is_followed(base) and base is not cls:
                self.package_class(base)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        own = USER_FILES[code.co_filename]
        made = not own and is_rewritten(code)  # by followed code
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                value = cell.cell_contents
                if own:
                    self.holder(cell)
                if own or made or type(value) is FunctionType:  # a library's wrapper may hold the user's function
                    new = self._visit(value)
                    if new is not value:
                        cell.cell_contents = new
        if type(registry := vars(function).get("registry")) is MappingProxyType:  # functools.singledispatch
            self._visit(tuple(registry.values()))
        if is_checkpoint(function):
            self.checkpoint(function)
        if own or made:
            self.function(function)
        if own:
            self._names(function.__globals__, names_in(original(code) or code))
            self._visit(function.__kwdefaults__)
            self._visit(function.__dict__ or None)
            defaults = self._visit(function.__defaults__)
            if defaults is not function.__defaults__:
                function.__defaults__ = defaults


_OPAQUE = frozenset(
    ["__annotations__", "__dataclass_fields__", "__dict__", "__weakref__", "_abc_impl", "__annotate_func__"]
)
