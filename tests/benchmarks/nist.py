"""Fits of NIST's nonlinear regression problems from both official starts, with default settings, beside SciPy.

python -m tests.benchmarks.nist FOLDER

FOLDER holds the .dat files of NIST's Statistical Reference Datasets for nonlinear regression. Their formulas are run
as Python. A fit matches if every parameter has 5 of the certified digits, and every standard error 3.
"""

import argparse
import pathlib
import re
import sys

import numpy as np
from scipy.optimize import least_squares

from tests.benchmarks.harness import table
from tests.notebook import Notebook

FUNCTIONS = {name: getattr(np, name) for name in ("arctan", "cos", "exp", "log", "pi", "sin")}


def problems(file):
    """For each start: the residuals' formula, the names that it reads, the start, and the certified answer."""
    text = file.read_text()
    head, _, rows = text.rpartition("\nData:")
    columns, *rows = rows.splitlines()
    data = dict(zip(columns.split(), np.loadtxt(rows).T, strict=True))
    left, right = re.search(r"(?ms)^ +(y|log\[y\]) +=(.+?)\+\s+e\s*$", head).groups()
    formula = " ".join(f"{left} - ({right})".split()).translate(str.maketrans("[]", "()"))
    names, numbers = zip(*re.findall(r"(?m)^ +(b\d+) =(.+)", head), strict=True)
    *starts, values, errors = np.loadtxt(numbers).T.tolist()
    return [(formula, FUNCTIONS | data, dict(zip(names, start, strict=True)), (values, errors)) for start in starts]


def with_diffmagic(formula, space, start):
    with Notebook() as nb:
        nb.shell.user_ns.update(space | start)
        nb.run(f"%%fit {' '.join(start)} --quiet\n{formula}")
        return [nb[name] for name in start], [(nb["fit"].stderr or {}).get(name) for name in start]


def with_scipy(formula, space, start):
    found = least_squares(lambda x: eval(formula, space | dict(zip(start, x, strict=True))), list(start.values()))
    noise = np.linalg.norm(found.fun) / np.sqrt(found.fun.size - found.x.size)
    return found.x, noise * np.linalg.norm(np.linalg.pinv(found.jac), axis=1)


def matches(title, fit, files):
    for file in files:
        for number, (*problem, certified) in enumerate(problems(file), 1):
            with np.errstate(all="ignore"):
                found = np.array(fit(*problem), float)
            good = np.all(abs(found / certified - 1) < [[1e-5], [1e-3]])
            if not good and fit is with_diffmagic:
                print(f"{title} misses {file.stem} from start {number}", file=sys.stderr)
            yield bool(good)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    files = sorted(parser.parse_args().folder.glob("*.dat")) or parser.error("the folder has no .dat files")
    tools = {"`%%fit`": with_diffmagic, "SciPy's `least_squares`": with_scipy}
    results = {title: list(matches(title, fit, files)) for title, fit in tools.items()}
    table(["Tool", "Fits that match"], [[title, f"{sum(good)} of {len(good)}"] for title, good in results.items()])
