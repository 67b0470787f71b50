"""A cell that starts each run with some earlier statements."""

import ast
import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from diffmagic.capture.code.rewrite import compiled, deep
from diffmagic.capture.programs import Cell
from diffmagic.capture.state.walk import names_in
from diffmagic.core.interrupts import interruptibly
from diffmagic.run.repeats import silenced

_ABSENT = object()


class Step(NamedTuple):
    """After the `statement`, the names in `restored` get back the values that they had when the run began."""

    statement: ast.stmt
    filename: str
    restored: tuple[str, ...] = ()


class Extended(Cell):
    def __init__(self, steps: Sequence[Step], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        with deep():
            self._codes = [compiled(ast.Module([copy.deepcopy(x.statement)], []), x.filename) for x in steps]
        self.steps, self._restored = steps, {name: None for step in steps for name in step.restored}
        self.codes = (*(plain for plain, _ in self._codes), *self.codes)
        self.names = tuple(dict.fromkeys([*self.names, *(name for code in self.codes for name in names_in(code))]))

    def maker(self) -> Any:
        return functools.partial(Extended, self.steps)

    def statements(self) -> list[ast.stmt]:
        reads = [ast.Expr(ast.Name(name, ast.Load())) for name in self._restored]
        return [*reads, *(step.statement for step in self.steps), *super().statements()]

    def shared(self) -> set[str]:
        return super().shared().union(self.names)

    def prepare(self, traced: bool) -> None:
        """Run the earlier statements alone."""
        namespace = self.namespace
        before = {name: namespace.get(name, _ABSENT) for name in self._restored}

        def restore(names: Any) -> None:
            for name in names:
                namespace[name] = before[name]
                if before[name] is _ABSENT:
                    del namespace[name]

        try:
            with silenced():
                for step, codes in zip(self.steps, self._codes, strict=True):
                    interruptibly(exec, codes[traced], namespace)
                    restore(step.restored)
        except BaseException:
            restore(before)
            raise

    def run(self, traced: bool) -> Any:
        self.prepare(traced)
        return super().run(traced)
