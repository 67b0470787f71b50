import numpy as np
import pytest

from tests.notebook import kinds

SETUP = "x, a = np.arange(6.0).reshape(2, 3), 0.3"
LOOPS = {
    "reads": "sum(float(e) * i * a for i, e in enumerate(np.nditer(x.T, order='C'))) + np.sum(np.nditer([[a, 2 * a]]))",
    "writes": """
out = np.zeros((2, 3))
with np.nditer([x, a, out], ['multi_index'], [['readonly'], ['readonly'], ['writeonly']]) as it:
    for u, v, o in it:
        o[...] = np.sin(u * v) * it.multi_index[1]
out.sum()""",
    "allocates": """
it = np.nditer([x, None], ['external_loop'])
while not it.finished:
    it[1] = a * it[0] ** 2
    it.iternext()
it.operands[1].sum()""",
    "updates": """
y, z = x + 1, np.ones(2)
for e in np.nditer(y, op_flags=['readwrite'], order='F'):
    e *= a
for e in np.nditer(z, op_flags=['readwrite']):
    e[...] = e * a
np.sum(y * y) + z @ z""",
    "reduces": """
s = np.zeros(3)
for u, t in np.nditer([x, s], ['reduce_ok'], [['readonly'], ['readwrite']]):
    t[...] += u * a
s @ s""",
}


@pytest.mark.parametrize("body", LOOPS.values(), ids=LOOPS)
def test_nditer(nb, body):
    nb.run(SETUP)
    value = nb.run(body)
    grads = nb.run(f"%%grad x a --check --compile --function f\n{body}")
    assert (grads.value, kinds(grads)) == (value, [])
    nb["f"].grad()
    replayed, moved = nb["f"].grad(a=0.7), nb.grad("a = 0.7", "x a", body)
    assert replayed["a"] == pytest.approx(moved["a"]) and np.allclose(replayed["x"], moved["x"])


def test_a_readonly_operand_refuses_a_write(nb):
    nb.run(SETUP)
    with pytest.raises(ValueError, match="read-only"):
        nb.run("%%grad a\nfor e in np.nditer(x * a):\n    e[...] = a\na")


def test_buffers_are_reported(nb):
    grads = nb.grad(SETUP, "x", "sum(c @ c for c in np.nditer(x, ['external_loop', 'buffered'], order='F'))")
    assert (grads.value, kinds(grads)) == (55, ["escaped"])
