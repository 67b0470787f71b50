"""The other names under which a cell reads a parameter's memory. A fit writes in place, so they move too."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Parameters, is_container
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.values import is_array
from diffmagic.model import paths, tree
from diffmagic.model.findings import listed
from diffmagic.model.paths import Attr, Path


def other_names(cell: Cell, parameters: Parameters, free: Collection[str], inputs: Collection[str]) -> list[str]:
    """A remark for each fitted leaf that has any."""
    blocks = defaultdict(list)
    for leaf in parameters.leaves:
        if leaf.name in free and is_array(leaf.value):
            blocks[id(device.owner(leaf.value))].append(leaf)
    found = defaultdict(list)
    for path, array in _arrays(cell, parameters, inputs) if blocks else ():
        for leaf in blocks.get(id(device.owner(array)), ()):
            if path != leaf.path[: len(path)] and device.overlap(array, leaf.value):
                found[leaf.name].append(paths.spell(path))
    return [
        f"{listed(names)} {'moves' if len(names) == 1 else 'move'} with {name}, whose memory "
        f"{'it shares' if len(names) == 1 else 'they share'}; to hold an array still, make it with .copy()"
        for name, names in found.items()
    ]


def _arrays(cell: Cell, parameters: Parameters, inputs: Collection[str]) -> Iterator[tuple[Path, Any]]:
    """Each array that the cell may read, by its path. A container has one path, and a declared one comes first."""
    walk, namespace = Walk(), cell.namespace
    cell.walk(walk)
    read = walk.scopes[id(namespace)][1]
    mentioned = {name for _, names in walk.scopes.values() for name in names}
    roots = [name for name in read if name in namespace and name not in cell.outputs and name not in inputs]
    seen = set()
    for root in dict.fromkeys([*parameters.tree.children, *roots]):
        pending: deque[tuple[Path, Any]] = deque([((root,), namespace[root])])
        while pending:
            path, value = pending.popleft()
            if is_array(value):
                yield path, value
            elif id(value) not in seen and is_container(value):
                seen.add(id(value))
                for key, part in tree.slots(value):
                    if not isinstance(part, int | float | str) and (type(key) is not Attr or key.name in mentioned):
                        pending.append(((*path, key), part))
