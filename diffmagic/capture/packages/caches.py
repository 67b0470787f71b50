"""A package may cache results by a digest of its arguments. For moving values, that would answer with a constant."""

from typing import Any

from diffmagic.capture.packages.journal import Journal
from diffmagic.core.tape import current_tape, open_tape
from diffmagic.core.threads import state
from diffmagic.dispatch.escapes import gather

_RECENT = 64  # digests, among which a key is looked for


def are_at_risk() -> bool:
    tape = current_tape()
    return tape is not None and bool(tape.escapes.digests)


def hashed(value: object) -> int:
    """`hash`, which notes its result if a moving value went into it."""
    tape = current_tape()
    if tape is None:
        return hash(value)
    before, result = len(tape.escapes.digests), hash(value)
    if len(tape.escapes.digests) > before or _has_digest(value) or any(x.live for x in gather(tape, value, 0)[0]):
        tape.escapes.digests += [result] if abs(result) > 2**32 else []  # a small one may well be a key to data
    return result


def refreshed(cache: dict[Any, Any], key: object) -> dict[Any, Any]:
    """Before a lookup by a digest, drop what an earlier call has stored under it."""
    journal = state.package
    if _has_digest(key) and not (type(journal) is Journal and journal.has_changed(cache)):
        cache.pop(key, None)
    return cache


def _has_digest(key: object) -> bool:
    if type(key) is tuple:
        return any(map(_has_digest, key))
    return type(key) in (int, str, bytes) and key in open_tape().escapes.digests[-_RECENT:]
