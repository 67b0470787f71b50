"""Seconds for a whole %%fit, beside SciPy's least_squares with finite differences on the same code.

python -m tests.benchmarks.fits [NAME...]

Each fit runs once in a process of its own, so recording and compiling count. %%fit must reach SciPy's loss.
"""

import argparse
import time

import numpy as np
from scipy.optimize import least_squares

from tests.benchmarks.harness import apart, as_function, chosen, table
from tests.notebook import Notebook

ABOUT = {
    "loop": "an epidemic in 40,000 scalar steps",
    "ode": "predators and prey through `solve_ivp`",
    "groups": "a curve for each group of a DataFrame",
    "spectrum": "12 peaks on 50,000 points",
    "rod": "conductivities in a heat equation",
}
FITS = {  # name: (setup, parameters, cell)
    "loop": (
        """\
def sick(beta, gamma):
    s, i, out = 0.99, 0.01, []
    for step in range(40_000):
        new = beta * s * i * 0.001
        s, i = s - new, i + new - gamma * i * 0.001
        if step % 400 == 0:
            out.append(i)
    return np.array(out)
seen = sick(0.6, 0.15) + rng.normal(0, 0.005, 100)
beta, gamma = 0.4, 0.2""",
        "beta gamma",
        "sick(beta, gamma) - seen",
    ),
    "ode": (
        """\
from scipy.integrate import solve_ivp
days = np.linspace(0, 30, 60)
def herds(a, b, c, d):
    rates = lambda t, y: [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]
    return solve_ivp(rates, (0, 30), [10.0, 5.0], t_eval=days, rtol=1e-8, atol=1e-10).y
seen = herds(0.8, 0.1, 0.6, 0.05) + rng.normal(0, 0.3, (2, 60))
a, b, c, d = 0.75, 0.11, 0.65, 0.048""",
        "a b c d",
        "herds(a, b, c, d) - seen",
    ),
    "groups": (
        """\
import pandas as pd
table = pd.DataFrame({"who": np.repeat(np.arange(60), 12), "t": np.tile(np.linspace(0.3, 12, 12), 60)})
def misfit(p):
    parts = []
    for who, rows in table.groupby("who"):
        dose, ka, ke = np.exp(p[who])
        parts.append(dose * (np.exp(-ke * rows.t) - np.exp(-ka * rows.t)) - rows.y)
    return np.concatenate(parts)
table["y"] = 0.0
table["y"] = misfit(np.log([5, 1.5, 0.2]) + rng.normal(0, 0.2, (60, 3))) + rng.normal(0, 0.03, 720)
p = np.tile(np.log([5, 1.5, 0.2]), (60, 1))""",
        "p",
        "misfit(p)",
    ),
    "spectrum": (
        """\
x = np.linspace(0, 100, 50_000)
def lines(p):
    return sum(h / (1 + ((x - c) / w) ** 2) for h, c, w in p)
true = np.column_stack([rng.uniform(1, 3, 12), np.linspace(6, 94, 12), rng.uniform(0.8, 1.5, 12)])
seen = lines(true) + rng.normal(0, 0.05, x.size)
p = true + rng.normal(0, 0.2, true.shape)""",
        "p",
        "lines(p) - seen",
    ),
    "rod": (
        """\
start = np.sin(np.linspace(0, 3 * np.pi, 202)) ** 2
def cooled(kappa):
    u, out = start.copy(), []
    for step in range(600):
        u[1:-1] += kappa * (u[2:] - 2 * u[1:-1] + u[:-2])
        if step % 200 == 199:
            out.append(u.copy())
    return np.concatenate([*out, 0.01 * np.diff(kappa)])
seen = cooled(0.25 + 0.1 * np.sin(np.linspace(0, 6, 200))) + rng.normal(0, 1e-4, 805)
kappa = np.full(200, 0.25)""",
        "kappa",
        "cooled(kappa) - seen",
    ),
}


def with_scipy(nb, params, cell):
    start = [nb[name] for name in params.split()]

    def residuals(x):  # a fit has one array, or only numbers
        return np.ravel(nb["residuals"](*([x.reshape(start[0].shape)] if np.ndim(start[0]) else x.tolist())))

    return least_squares(residuals, np.ravel(start)).fun


def with_diffmagic(nb, params, cell):
    nb.run(f"%%fit {params} --quiet\n{cell}")
    return nb["fit"].residuals


def measure(name, ours):
    setup, params, cell = FITS[name]
    with Notebook() as nb:
        nb.run(f"rng = np.random.default_rng(0)\n{setup}\n{as_function('residuals', params, cell)}")
        began = time.perf_counter()
        left = (with_diffmagic if ours else with_scipy)(nb, params, cell)
        took = time.perf_counter() - began
        return {"seconds": took, "loss": np.sum(np.square(left)), "size": sum(np.size(nb[p]) for p in params.split())}


def row(name):
    theirs, ours = apart(measure, name, False), apart(measure, name, True)
    if not (theirs and ours):
        return [f"`{name}`, {ABOUT[name]}", None, None, None, None]
    ratio = ours["seconds"] / theirs["seconds"] if ours["loss"] <= 1.0001 * theirs["loss"] else "a higher loss"
    return [f"`{name}`, {ABOUT[name]}", ours["size"], theirs["seconds"], ours["seconds"], ratio]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    table(["Fit", "Parameters", "SciPy", "`%%fit`", "Ratio"], map(row, chosen(parser, parser.parse_args().names, FITS)))
