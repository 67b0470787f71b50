"""What solvers' rules share: SciPy solves, and then the callback is traced near the solution for a formula."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import LowLevelCallable

from diffmagic.capture.state.visits import on_host
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import Kind, like
from diffmagic.core.nests import nested_map, plain, rebuild
from diffmagic.core.op import Unsupported, asarray, decide, fresh
from diffmagic.core.tape import Step, current_tape, open_tape, using
from diffmagic.core.threads import muted
from diffmagic.core.values import Array, copied, is_active, is_array, is_traced
from diffmagic.dispatch.effects import Function, any_active, at_end, escaped, silenced, steps_in
from diffmagic.dispatch.escapes import escape
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import callback
from diffmagic.dispatch.traits import library
from diffmagic.solvers.stretches import inputs


class Solve:
    """One call of a solver: its arguments by name, and what is learnt about its callbacks."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.name, self.given = name, given
        self.tape = open_tape()
        self.start = self.tape.size
        self.sources = steps_in(given)
        self.moving = bool(self.sources)
        self.plain_args: Any = ()  # the callbacks' further arguments, as SciPy has them
        self.exact = False  # whether the result takes its value from the formula too
        self.again: Function = lambda **changes: None  # SciPy's result with some arguments changed
        self.tried: list[float] = []  # of each of SciPy's own calls, the first number among the first two arguments

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name)

    def is_current(self) -> bool:
        return current_tape() is self.tape

    def watched(self, func: Any) -> Any:
        """`func` for SciPy. It is traced only until it touches something active: no more is to be learnt."""
        if type(func) in (list, tuple):
            return type(func)(map(self.watched, func))
        if not callable(func):
            return plain(func)
        call = functools.cache(lambda: callback(func))

        @functools.wraps(func, updated=())
        def watcher(*args: Any, **kwargs: Any) -> Any:
            for arg in args[:2]:
                if isinstance(arg, float):
                    self.tried.append(arg)
                    break
            if self.moving:
                with using(None):
                    return plain(func(*[plain(x) if type(x) is Array else x for x in args], **kwargs))
            before = self.tape.size
            copies = [fresh(arg.copy()) if is_array(arg) else arg for arg in args]  # SciPy may free its own
            result = call()(*copies, **kwargs)
            for arg, copy in zip(args, copies, strict=True):
                if copy is not arg and arg.flags.writeable:
                    arg[...] = plain(copy)
            steps = self.tape.steps(before)
            self.moving = any_active(result) or any(step.live or step.op.kind is not Kind.SMOOTH for step in steps)
            return plain(result)

        vars(watcher).update({name: getattr(func, name) for name in ("terminal", "direction") if hasattr(func, name)})
        return watcher

    def bound(self, func: Any) -> Function:
        """A callback with the call's `args` filled in, whose result is one number or array."""
        call, extra = callback(func), self["args"] or ()
        return lambda *args: asarray(call(*args, *extra))

    def lost(self, value: Any, why: str, sources: Sequence[Step] = ()) -> Any:
        """A nest with its plain reals marked as escaped from `sources`, or else from all that the call has read."""

        def mark(item: Any) -> Any:
            if like(item) is None or np.result_type(item).kind not in "fc":
                return item if type(item) is not np.ndarray else adopt(item)
            return escaped(copied(item), self.name, sources or self.sources, why)

        return _everywhere(mark, value)

    def note_sources(self) -> None:
        """Find the steps from before the call that the callbacks have read."""
        self.sources = list(dict.fromkeys([*self.sources, *inputs(self.start)]))

    def attach(self, formula: Any, value: Any, why: str) -> Any:
        """SciPy's `value` with the gradients of `formula`, which mirrors it. A real that it leaves out has escaped."""
        if formula is None:
            return self._unfollowed(value, why)
        if type(formula) is dict:
            return self._fill(value, formula, why)
        if type(formula) in (tuple, list):
            formula = [*formula, *[None] * (len(value) - len(formula))]
            parts = [self.attach(a, b, why) for a, b in zip(formula, value, strict=True)]
            return parts if type(value) is list else rebuild(value, parts)
        if like(value) is None:
            return formula
        decide(formula)  # it holds only at these values, so a recording of it can't be reused at others
        formula = formula if np.shape(formula) == np.shape(value) else np.reshape(formula, np.shape(value))
        return formula if self.exact else tie(formula, value)

    def _unfollowed(self, value: Any, why: str) -> Any:
        if isinstance(value, dict):
            return self._fill(value, {}, why)
        if isinstance(value, tuple):
            return self.attach((), value, why)
        if like(value) is None and library(type(value)) == "scipy":
            self.tape.escapes.marked[id(value)] = (value, escape(self.tape, self.name, self.sources, None, why))
        return self.lost(value, why)

    def _fill(self, result: Any, formulas: dict[str, Any], why: str) -> Any:
        """Put traced values into a result object, until the run ends."""
        fields = result if isinstance(result, dict) else vars(result)
        fields.update({name: self.attach(formulas.get(name), part, why) for name, part in fields.items()})
        at_end(lambda: fields.update(plain(dict(fields))))
        return result


def _everywhere(convert: Function, value: Any) -> Any:
    """Like `nested_map`, but numbers are converted too."""
    if type(value) is list or isinstance(value, tuple):
        parts = [_everywhere(convert, part) for part in value]
        return parts if type(value) is list else rebuild(value, parts)
    return {key: _everywhere(convert, part) for key, part in value.items()} if type(value) is dict else convert(value)


def spread(extra: Any) -> Any:
    return tuple(extra) if np.iterable(plain(extra)) else extra


def solver(
    func: Any, *callbacks: str, pack: Function = lambda extra: (extra,), **converters: Function
) -> Callable[[Function], Function]:
    """Register `rule(solve, result)`, which gives a formula for `result` or raises `Unsupported`.

    `callbacks` names the arguments that are functions. `pack` does what SciPy does to `args` that aren't a tuple.
    `converters` give SciPy's form of the arguments that they are named after, as `convert(solve, value)`.
    """
    signature = inspect.signature(func)

    def register(rule: Function) -> Function:
        @implements(func, always=True)
        def handler(*args: Any, **kwargs: Any) -> Any:
            with on_host(func.__name__, args, kwargs) as values:  # its callbacks get SciPy's own arrays
                values.append(solved(*values[0], **values[1]))
            return values[-1]

        def solved(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            if any(isinstance(given.get(name), LowLevelCallable) for name in callbacks):
                raise Unsupported("its function is compiled; pass the Python function")
            if not isinstance(given.get("args"), tuple | None):
                given["args"] = pack(given["args"])
            defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
            solve = Solve(func.__name__, defaults | given)
            for name, value in given.items():
                if name in callbacks:
                    given[name] = solve.watched(value)
                elif name in converters:
                    given[name] = converters[name](solve, value)
                elif name == "args" and type(value) is tuple:  # a container stays the user's own
                    given[name] = tuple(plain(item) if is_active(item) else item for item in value)
                else:
                    given[name] = handed_over(value)

            def again(**changes: Any) -> Any:
                count = len(solve.tried)
                given.update(changes)
                try:
                    return func(*call.args, **call.kwargs)
                finally:
                    del solve.tried[count:]

            solve.again, solve.plain_args = again, given.get("args") or ()
            with solve.tape.held():  # the rule sweeps over what the callbacks have recorded
                result = func(*call.args, **call.kwargs)
                return _followed(solve, rule, result) if solve.moving else nested_map(adopt, result)

        return rule

    return register


def handed_over(value: Any) -> Any:
    """An argument that has no part in the formula. A function among these, such as a Jacobian, runs untraced."""
    if type(value) is dict:
        return {key: handed_over(part) for key, part in value.items()}
    if not inspect.isroutine(value) and not isinstance(value, functools.partial):
        return plain(value).copy("K") if is_traced(value) and is_array(plain(value)) else plain(value)

    @functools.wraps(value, updated=())
    def untraced(*args: Any, **kwargs: Any) -> Any:
        with using(None):
            return plain(value(*args, **kwargs))

    return untraced


def _followed(solve: Solve, rule: Function, result: Any) -> Any:
    formula, why = None, "only its solution has a gradient"

    def stored(value: Any) -> Any:
        return solve.lost(value, "its callback stored this value while SciPy ran; compute it again from the solution")

    with solve.tape.workspace.capture.aside(list(solve.given.values()), stored), muted(), silenced():
        try:
            formula = rule(solve, result)
        except Unsupported as reason:
            why = str(reason)
        except (ArithmeticError, ValueError) as error:  # at a point that SciPy didn't try
            why = f"close to the solution, its callback raised {error!r}"
        solve.note_sources()
    return solve.attach(formula, result, why)
