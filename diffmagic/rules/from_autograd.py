"""autograd's own helper primitives, restated so that they use our rules and write only where the tape can see."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import VSpace, sparse_add
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vjps import untake
from autograd.numpy.numpy_wrapper import array_from_args

from diffmagic import compat
from diffmagic.core.indexing import setitem
from diffmagic.core.op import fresh
from diffmagic.core.values import is_traced
from diffmagic.dispatch.effects import require
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import traced

implements(ArrayBox.__getitem__, replayable=True)(lambda a, index: a[index])
implements(anp.concatenate_args, replayable=True)(lambda axis, *arrays: np.concatenate(arrays, axis))
implements(array_from_args, replayable=True)(lambda args, kwargs, *items: traced(np.array)(items, *args, **kwargs))
implements(anp.make_diagonal, replayable=True)(lambda d, **_: d[..., None] * np.eye(d.shape[-1], dtype=d.dtype))
implements(type(anp.r_).__getitem__)(lambda joiner, key: traced(np.r_.__getitem__)(key))
implements(type(anp.c_).__getitem__)(lambda joiner, key: traced(np.c_.__getitem__)(key))
implements(VSpace.add, replayable=True)(lambda space, a, b: a + b)
implements(VSpace.mut_add, replayable=True)(lambda space, a, b: b if a is None else a + b)
implements(VSpace.scalar_mul, replayable=True)(lambda space, x, a: x * a)
implements(VSpace.covector, replayable=True)(lambda space, x: np.conj(x))
implements(VSpace.inner_prod, replayable=True)(lambda space, x, y: np.real(np.vdot(x, y)))


@implements(compat.autograds_array(), replayable=True)
def _array(*args: Any) -> Any:
    require(compat.AUTOGRAD_ARRAY)
    options, keywords, value = args
    return traced(np.array)(value, *options, **keywords)


@implements(untake, replayable=True)
def _untake(g: Any, index: Any, space: Any) -> Any:
    total = fresh(space.zeros())
    setitem(total, index, g, add=True)
    return total


@implements(sparse_add, replayable=True)
def _sparse_add(space: Any, total: Any, sparse: Any) -> Any:
    return total + sparse.mut_add(space.zeros()) if is_traced(total) else sparse.mut_add(total)
