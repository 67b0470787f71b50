"""`--compile`: one turn of each of a run's loops as machine code, which later runs replay without Python."""

from diffmagic.compiler.replayed import Replayed

__all__ = ["Replayed"]
