"""Changing code that has no source to rewrite."""

import builtins
import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from autograd import checkpoint
from autograd.core import primitive_vjps

from diffmagic.capture.code.rewrite import Origin
from diffmagic.core.forms import Function

_SEEING = frozenset(["type", "id", "hasattr", "getattr", "float", "complex"])  # they would see a value's wrapper


def sees_tracers(code: CodeType) -> bool:
    return not _SEEING.isdisjoint(code.co_names) or any(type(c) is CodeType and sees_tracers(c) for c in code.co_consts)


def with_stand_ins(code: CodeType, namespace: dict[str, Any], stand_in: Callable[[Any], Any]) -> CodeType:
    """`code`, with each call of a built-in function that would see a wrapper going to its stand-in."""
    if not sees_tracers(code):
        return code
    constants = [with_stand_ins(c, namespace, stand_in) if type(c) is CodeType else c for c in code.co_consts]
    patched, start = bytearray(code.co_code), None
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        start = this.offset if start is None else start
        if this.opname == "EXTENDED_ARG":
            continue
        called = this.opname == "LOAD_GLOBAL" and (this.arg or 0) & 1
        if called and this.argval in _SEEING and this.argval not in namespace:
            load = [("EXTENDED_ARG", len(constants) >> 8), ("LOAD_CONST", len(constants) & 255)]
            new = [*load, ("PUSH_NULL", 0)] if sys.version_info >= (3, 13) else [("PUSH_NULL", 0), *load]
            new += [("NOP", 0)] * ((following.offset - start) // 2 - len(new))  # in place of its inline cache
            patched[start : following.offset] = bytes(byte for name, arg in new for byte in (dis.opmap[name], arg))
            constants.append(stand_in(getattr(builtins, this.argval)))
        start = None
    return code.replace(co_code=bytes(patched), co_consts=(*constants, Origin(code, sourceless=True)))


def is_checkpoint(function: Function) -> bool:
    """Whether `function` came from `autograd.checkpoint`."""
    rule = primitive_vjps.get(function) if type(function) is FunctionType and "fun" in vars(function) else None
    for _ in range(3):  # each layer of defvjp holds the next in its closure
        if getattr(rule, "__code__", None) is _checkpoint_rule():
            return True
        rule = next((cell.cell_contents for cell in getattr(rule, "__closure__", None) or ()), None)
    return False


@functools.cache
def _checkpoint_rule() -> CodeType:
    return next(constant for constant in checkpoint.__code__.co_consts if type(constant) is CodeType)


@functools.cache
def passing_through(code: CodeType) -> CodeType:
    """Code for one of autograd's primitives that only calls the function inside it."""
    names = ", ".join(code.co_freevars)
    source = f"lambda {names}: lambda *args, **kwargs: ({names}) and f_raw(*args, **kwargs)"
    outer = compile(source, __file__, "eval").co_consts[0]
    inner: CodeType = next(constant for constant in outer.co_consts if type(constant) is CodeType)
    return inner.replace(co_consts=(*inner.co_consts, Origin(code)))
