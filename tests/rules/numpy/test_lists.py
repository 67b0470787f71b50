"""Lists and tuples of traced values, where NumPy takes an array."""

import ast

import numpy as np
import pytest

import diffmagic
from tests.rules.test_everyday import EXPRESSIONS, SCOPE
from tests.rules.tester import INPUTS, along, compile_expression, directions, names_in, project, slope

MORE = [
    "np.partition(M, 3, axis=None)",
    "np.clip(x, y, None)",
    "np.ptp(M, axis=0)",
    "np.diff(M, 2, append=c)",
    "np.linalg.vector_norm(M, axis=0, ord=1)",
]


def with_sequences(expression, form):
    """The expression with each array input that is an argument of a call put in `form`."""

    def converted(node):
        is_array = isinstance(node, ast.Name) and np.ndim(INPUTS.get(node.id))
        return ast.parse(form.format(node.id), mode="eval").body if is_array else node

    tree = ast.parse(expression)
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        call.args = list(map(converted, call.args))
        for keyword in call.keywords:
            keyword.value = converted(keyword.value)
    return ast.unparse(tree)


def plain_cases():
    """Those that the untraced library accepts."""
    for expression in EXPRESSIONS + MORE:
        for form in ("{}.tolist()", "tuple({})"):
            changed, names = with_sequences(expression, form), names_in(expression)
            try:
                project(compile_expression(changed, names, SCOPE)(*(INPUTS[name].copy() for name in names)))
            except (AttributeError, TypeError, ValueError):
                continue
            if changed != ast.unparse(ast.parse(expression)):
                yield changed


@pytest.mark.filterwarnings("ignore::diffmagic.GradientWarning")
@pytest.mark.parametrize("expression", list(plain_cases()))
def test_a_sequence_works_like_an_array(expression):
    names = names_in(expression)
    function, arrays = compile_expression(expression, names, SCOPE), [np.array(INPUTS[name]) for name in names]

    def loss(*values):
        return project(function(*(value[()] for value in values)))

    grads = diffmagic.gradient(lambda: loss(*arrays), dict(zip(names, arrays, strict=True)))
    assert not [finding for finding in grads.findings if finding.kind in ("escaped", "numeric")]
    ways, found = directions(arrays, 0), [0 if grads[name] is None else grads[name] for name in names]
    assert along(found, ways) == pytest.approx(slope(loss, arrays, ways), rel=1e-5, abs=1e-6)
