"""The IPython extension. Nothing below this layer imports IPython."""

import contextlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from IPython.utils.capture import capture_output

from diffmagic.core.positions import NAMERS
from diffmagic.magics.commands import DiffMagics
from diffmagic.magics.completion import Completion
from diffmagic.model.paths import Path
from diffmagic.run.repeats import SILENCERS

_declared: WeakKeyDictionary[Any, list[Path]] = WeakKeyDictionary()  # survives a reload
_undo: WeakKeyDictionary[Any, contextlib.ExitStack] = WeakKeyDictionary()


def load(shell: Any) -> None:
    unload(shell)
    magics = DiffMagics(shell, _declared.setdefault(shell, []))
    shell.register_magics(magics)
    _undo[shell] = undo = contextlib.ExitStack()
    undo.callback(Completion(shell).remove)
    for event, listener in [
        ("pre_run_cell", magics.recorder.before_cell),
        ("pre_run_cell", magics.sources.before_cell),
        ("post_run_cell", magics.recorder.after_cell),
    ]:
        shell.events.register(event, listener)
        undo.callback(shell.events.unregister, event, listener)
    additions: list[tuple[list[Any], Callable[..., Any]]] = [
        (NAMERS, magics.sources.name),
        (SILENCERS, lambda: capture_output(stdout=False, stderr=False)),
    ]
    for table, entry in additions:
        table.append(entry)
        undo.callback(table.remove, entry)
    undo.callback(shell.configurables.remove, magics)
    undo.callback(shell.magics_manager.registry.pop, type(magics).__name__, None)
    for kind, table in magics.magics.items():
        for name in table:
            undo.callback(shell.magics_manager.magics[kind].pop, name, None)


def unload(shell: Any) -> None:
    if shell in _undo:
        _undo.pop(shell).close()
