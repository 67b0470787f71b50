"""A case as plain Python, which gives the answers that the magics are held to."""

import ast
import contextlib
import io

import numpy as np

from diffmagic.model import paths, tree


def earlier_cells(case):
    return [case["setup"]] if isinstance(case["setup"], str) else case["setup"]


def fresh(case):
    space = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()):
        for source in ("import math\nimport numpy as np", *earlier_cells(case)):
            exec(source, space)
    return space


def evaluate(source, space):
    """The last expression's value, and what was printed."""
    *body, last = ast.parse(source).body
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(body, []), "<plain>", "exec"), space)
        return eval(compile(ast.Expression(last.value), "<plain>", "eval"), space), printed.getvalue()


def directions(leaf, count):
    real, imaginary = np.random.default_rng(0).normal(size=(2, count, *np.shape(leaf)))
    return real + 1j * imaginary if np.iscomplexobj(leaf) else real


def slope(case, path, way):
    values = []
    for sign in (1, -1):
        space = fresh(case)
        leaf = eval(path, space)
        step = 1e-6 * max(1.0, np.abs(leaf).max())
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc":
            leaf += sign * step * way  # in place, so that its views move too
        else:
            moved = leaf + sign * step * way
            tree.replace(space, paths.parse(path), moved if np.ndim(moved) else moved.item())
        values.append(evaluate(case.get("fd_of", case["cell"]), space)[0])
    return (values[0] - values[1]) / (2 * step)


def with_parameters(case):
    """A single call's parameters are the real or complex inputs that move its result."""
    space, call = fresh(case), case["call"]
    names = {node.id for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Name)} - {"k", "holes"}
    inputs = sorted(name for name in names if np.asarray(space.get(name)).dtype.kind in "fc")
    moving = [name for name in inputs if abs(slope(case, name, directions(space[name], 1)[0])) > 1e-8]
    excused = "zero" if not moving else "kink" if "==" in call or "!=" in call else ""
    chosen = moving or inputs
    return case | {"params": " ".join(chosen), "gradient": dict.fromkeys(chosen, "fd"), "may_warn": excused}
