"""A first notebook, run in the terminal."""

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELLS = [
    """\
%load_ext diffmagic
import numpy as np
t = np.linspace(0, 5, 50)
rate, start, cutoff = 0.5, np.array([1.0, 0.5]), 0.2""",
    """\
%%grad rate start cutoff
y = np.zeros(50)
y[0] = start.sum()
for i in range(1, 50):
    y[i] = y[i - 1] * (1 - 0.1 * rate)
np.mean((y * (y > cutoff) - np.exp(-t)) ** 2)""",
]


def main() -> None:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for count, cell in enumerate(CELLS, 1):
        print(f"In [{count}]:\n{cell}\n")
        shell.run_cell(cell, store_history=True).raise_error()
