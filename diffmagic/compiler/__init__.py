"""`--compile`: a run and its backward pass as one flat program, which later runs replay without Python."""

from diffmagic.compiler.replayed import Replayed

__all__ = ["Replayed"]
