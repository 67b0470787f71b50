"""How far a run may grow before it is refused."""

import contextlib
import pathlib
from dataclasses import dataclass

import psutil

SURELY_FREE = 2**27  # bytes that a run may take without asking the machine
_RAISE = "check that the loop ends; if it does, raise the limit with %config DiffMagics.{} = ..."


@dataclass
class Limits:
    steps: int = 50_000_000
    tape_bytes: int = 8 * 2**30
    tape_budget: int = 512 * 2**20
    depth: int = 200
    jacobian: int = 100_000_000
    numeric: int = 2_000
    outcomes: int = 4_096


LIMITS = Limits()


def most_steps() -> int:
    return min(LIMITS.steps, 2**31 - 2)  # a step's number has 32 bits


def budget() -> int:
    """The bytes past which a tape's values are computed again instead of kept."""
    return min(LIMITS.tape_budget, LIMITS.tape_bytes // 2)


def spelled(size: int) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def excess(steps: int, saved: int, total: int) -> tuple[str, str] | None:
    """What a tape has outgrown, and the remedy. `saved` and `total` are its bytes without and with its rows."""
    if steps > most_steps():
        return f"{most_steps():,} steps", _RAISE.format("max_steps")
    if saved > LIMITS.tape_bytes:
        return f"{LIMITS.tape_bytes / 2**30:.3g} GiB of saved values", _RAISE.format("max_tape_bytes")
    if total >= SURELY_FREE and free_memory() < 2 * SURELY_FREE + 10 * steps:  # the sweep needs some too
        hint = "check that the loop ends; if it does, free some memory, or split the data with --over"
        return f"{total / 2**30:.3g} GiB, and the machine has no more memory", hint
    return None


def free_memory() -> int:
    """The bytes that the host, and a container that the process runs in, can still give."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # there is no control group, or it has no limit
        group = pathlib.Path("/sys/fs/cgroup")
        held = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(held))
    return free
