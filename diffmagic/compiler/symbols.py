"""Running an elementwise rule on nodes in place of arrays, which gives its formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from diffmagic.compiler.nodes import Graph, Node


class _Symbol(NDArrayOperatorsMixin):
    """All that would need its entries raises `TypeError`."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node, self.dtype = graph, node, node.dtype

    def _applied(self, function: Any, args: Sequence[Any]) -> "_Symbol":
        return _Symbol(self.graph, self.graph.apply(function, *[x.node if type(x) is _Symbol else x for x in args]))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        usual = method == "__call__" and ufunc.nout == 1 and ufunc.signature is None and not options
        return self._applied(ufunc, args) if usual else NotImplemented

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: Any) -> Any:
        if function is np.iscomplexobj:
            return False
        return self._applied(function, args) if function is np.where and len(args) == 3 else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError


def by_rule(graph: Graph, node: Node, which: int, g: Node) -> Node | None:
    """`g` times the slope of a map along one of its inputs. None if the rule does more than arithmetic."""
    op = node.origin.op  # type: ignore[union-attr]
    real = op.forward in _ARITHMETIC or not any(x.dtype.kind == "c" for x in (node, g, *node.inputs))
    if not op.replayable or op.joint is not None or not real:
        return None
    args = [x.data if x.kind == "constant" and type(x.data) in _NUMBERS else _Symbol(graph, x) for x in node.inputs]
    try:
        with np.errstate(all="ignore"):
            found = op.rules[which](_Symbol(graph, g), _Symbol(graph, node), *args)  # type: ignore[misc]
    except (TypeError, AttributeError):
        return None
    return found.node if type(found) is _Symbol else None


_NUMBERS = (int, float, np.float64)
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.negative)  # their rules suit complex numbers as they are
