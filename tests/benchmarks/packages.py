"""What it costs to follow an installed package, and a function that Numba has compiled.

python -m tests.benchmarks.packages [NAME...]

Each runs in a process of its own. The plain call comes first, so that imports and Numba's compiling aren't counted.
"""

import argparse

import numpy as np

from tests.benchmarks.harness import apart, as_function, best, chosen, seconds, table
from tests.cases import FOLDER, load
from tests.notebook import Notebook

ABOUT = {
    "pvlib": "irradiance on a panel",
    "xarray": "a weighted mean",
    "astropy": "distances in a cosmology",
    "scikit-learn": "a pipeline's prediction",
    "stepper": "a pendulum for 100,000 steps",
    "stencil": "50 steps on a 64 × 64 grid",
}
PACKAGES = {  # cases in libraries.toml
    "pvlib": "pvlib-poa-irradiance",
    "xarray": "xarray-weighted-mean",
    "astropy": "astropy-cosmology-distmod",
    "scikit-learn": "sklearn-pipeline-predict",
}
JITTED = {
    "stepper": {
        "setup": """
            from numba import njit
            @njit
            def swing(g, drag, steps):
                x, v, total = 1.0, 0.0, 0.0
                for _ in range(steps):
                    v -= 0.001 * (g * np.sin(x) + drag * v)
                    x += 0.001 * v
                    total += x * x
                return total
            g, drag = 9.8, 0.1""",
        "params": "g drag",
        "cell": "swing(g, drag, 100_000)",
    },
    "stencil": {
        "setup": """
            from numba import njit
            @njit
            def spread(start, kappa, steps):
                u, new = start.copy(), start.copy()
                for _ in range(steps):
                    for i in range(1, u.shape[0] - 1):
                        for j in range(1, u.shape[1] - 1):
                            near = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                            new[i, j] = u[i, j] + kappa * (near - 4 * u[i, j])
                    u, new = new, u
                return u
            start, kappa = np.random.default_rng(0).normal(size=(64, 64)), 0.1""",
        "params": "start kappa",
        "cell": "np.sum(spread(start, kappa, 50) ** 2)",
    },
}


def plain_seconds(nb, case):
    nb.run(case["setup"])
    nb.run(as_function("plain", case["params"], case["cell"]))
    return best(nb["plain"], *[nb[name] for name in case["params"].split()])


def magic(case, flags=""):
    return f"%%grad {case['params']} --quiet --function f {flags}\n{case['cell']}"


def package(name):
    case = next(case for case in load(FOLDER / "libraries.toml") if case["id"] == PACKAGES[name])
    with Notebook() as nb:
        plain = plain_seconds(nb, case)
        nb.run("warm = 1.0")
        nb.run("%%grad warm --quiet\nnp.sin(warm)")
        added = seconds(nb.run, magic(case)) - best(nb.run, magic(case))
        return [plain * 1e3, added, best(nb["f"].grad) / plain]


def jitted(name):
    with Notebook() as nb:
        plain, multiples = plain_seconds(nb, JITTED[name]), []
        for flags in ("", "--compile"):
            nb.run(magic(JITTED[name], flags))
            multiples.append(best(nb["f"].grad) / plain)
            got = nb["f"].grad()
            assert not [f for f in got.findings if f.kind in ("eager", "escaped", "numeric")], got.findings
            for path, gradient in nb["grads"].items():
                np.testing.assert_allclose(got[path], gradient, rtol=1e-7, atol=1e-12)
        return [plain * 1e3, *multiples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names = chosen(parser, parser.parse_args().names, PACKAGES | JITTED)
    for measure, known, header in (
        (
            package,
            PACKAGES,
            ["Package", "Plain call, ms", "The first call adds, s", "A later gradient, in plain calls"],
        ),
        (jitted, JITTED, ["Function", "Jitted call, ms", "diffmagic, in jitted calls", "`--compile`, in jitted calls"]),
    ):
        if some := [name for name in names if name in known]:
            table(header, ([f"`{name}`, {ABOUT[name]}", *(apart(measure, name) or [None] * 3)] for name in some))


if __name__ == "__main__":
    main()
