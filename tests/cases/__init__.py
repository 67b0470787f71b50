"""Whole cells with known answers, and the judge of what the magics make of them.

Each line of calls.txt is one call on the names in call_inputs.py. A `[[case]]` in a TOML file has these keys:

| Key | Meaning |
|---|---|
| `setup` | An earlier cell, or a list of them. `np` and `math` are imported |
| `params`, `options`, `cell` | The magic's line and body |
| `needs` | A package without which the case is skipped. requirements.txt lists them |
| `gradient` | For each path, an expression, or "fd" for finite differences of the plain cell or of `fd_of` |
| `max_stderr` | The most that an estimate's standard error may be |
| `finding` | A `kind` that must be reported for each `param`, on a line that contains `at` |
| `or_finding` | A warning that may stand in for the gradient |
| `may_warn` | Kinds of warning that are no false alarm |
| `numeric` | Whether pytest accepts a gradient that came from finite differences |
| `values`, `stderr` | What `%%fit` must find for each path, within `tol` and `tol_stderr` |
| `at_least`, `at_most` | The range of a fit's loss |
| `or_warning` | Whether any warning may stand in for a fit's answer |
"""

import pathlib
import tomllib

FOLDER = pathlib.Path(__file__).parent


def load(path):
    if path.suffix == ".toml":
        return tomllib.loads(path.read_text())["case"]
    inputs = (FOLDER / "call_inputs.py").read_text()
    return [
        {"id": call, "call": call, "setup": inputs, "cell": f"project({call})"}
        for call in path.read_text().splitlines()
    ]
