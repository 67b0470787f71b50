import numpy as np
import pytest

SETUP = """
batches = [np.array([1.0, 3.0]) + i for i in range(3)]
class Norm:
    def __init__(self):
        self.mean, self.inplace, self.gain = 0.0, np.zeros(1), np.ones(1)
    def __call__(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        self.inplace[:] = 0.9 * self.inplace + 0.1 * x.mean()
        return self.gain * (x - x.mean())
norm, w, level, seen = Norm(), np.ones(1), 0.0, []
"""
LOSS = "np.sum((norm(x) - 2 * (x - x.mean())) ** 2)"


def running_mean(count):
    mean = 0
    for i in range(count):
        mean = 0.9 * mean + 0.1 * (2 + i % 3)
    return mean


@pytest.mark.parametrize("flags", ["", "--compile", "--estimator score --samples 4"])
def test_adam_carries_state_from_step_to_step(nb, flags):
    nb.run(SETUP)
    nb.run(f"%%fit norm.gain --over x=batches --method adam --steps 20 {flags}\nseen.append(x[0])\n{LOSS}")
    assert nb["seen"] == [1 + i % 3 for i in range(20)]
    np.testing.assert_allclose([nb["norm"].mean, *nb["norm"].inplace], running_mean(20))


def test_lbfgs_makes_a_pass_for_each_step(nb):
    nb.run(SETUP)
    fit = nb.run(f"%%fit norm.gain norm.mean --over x=batches\n{LOSS}")
    np.testing.assert_allclose([nb["norm"].mean, fit.params["norm.mean"]], running_mean(3 * len(fit.history)))
    assert nb["norm"].gain == pytest.approx(2)


@pytest.mark.parametrize("flags", ["", "--compile"])
def test_a_loss_that_reads_its_state(nb, flags):
    nb.run(SETUP)
    cell = "level = 0.99 * level + 0.01 * x.mean()\nw = w * 2\nnp.sum((w - level) ** 2)"
    assert "--method adam" in str(nb.error(f"%%fit w --over x=batches --method lbfgs\n{cell}"))
    assert (nb["level"], nb["w"]) == (0, 1)
    fit = nb.run(f"%%fit w --over x=batches {flags}\n{cell}")
    level = 0
    for i in range(1000):
        level = 0.99 * level + 0.01 * (2 + i % 3)
    assert (nb["level"], nb["w"][0]) == (pytest.approx(level), pytest.approx(1.5, abs=0.01))
    losses = []
    for x in nb["batches"]:
        losses.append((2 * nb["w"][0] - 0.99 * level - 0.01 * x.mean()) ** 2)
    assert fit.value == pytest.approx(sum(losses))


def test_a_cell_without_state_leaves_nothing(nb):
    nb.run(SETUP)
    nb.run("%%fit w --over x=batches --steps 9 --lr 0.1\nfor i in range(2):\n    h = w * x\nh - 1")
    assert "h" not in nb.shell.user_ns
