"""From a magic's flags to the objects that carry them out. Each is imported when asked for, since some are slow to."""

import ast
import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

from IPython.core.error import UsageError

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Parameters
from diffmagic.compiler.replayed import Replayed, available
from diffmagic.magics.arguments import ERROR_BARS, Arguments
from diffmagic.magics.history import Recorder
from diffmagic.model import paths
from diffmagic.model.paths import Path
from diffmagic.run.objective import Objective
from diffmagic.run.workers import Meter, Repeated
from diffmagic.upstream.survey import Survey, survey

_FIT_SAMPLES = 32  # for each step: the steps average the noise too
# A flag, and those of which it needs one.
_NEEDS = {"--samples": ("--estimator",), "--seed": ("--estimator",), "--cluster": ("--over", "--estimator")}
_NEEDS |= {"--epochs": ("--over",), "--validate": ("--over",)}
_CLASHES = [("--epochs", "--steps"), ("--compile", "--no-compile"), ("--over", "--lines"), ("--jacobian", "--lines")]


def _check_flags(given: Arguments) -> None:
    for flag, needed in _NEEDS.items():
        if given[flag] is not None and not any(given[other] for other in needed):
            raise UsageError(f"{flag} has no effect without {' or '.join(needed)}.")
    for a, b in _CLASHES:
        if given[a] and given[b]:
            raise UsageError(f"{a} and {b} don't go together.")
    if given["--estimator"] != "smooth" and (given["--sigma"] or (given["--bounds"] and given.magic == "grad")):
        flag, advice = ("--sigma", ERROR_BARS * (given.magic == "fit")) if given["--sigma"] else ("--bounds", "")
        raise UsageError(f"{flag} has no effect without --estimator smooth.{advice}")
    if (given["--epochs"] or given["--validate"]) and given["--method"] not in (None, "adam"):
        raise UsageError("--epochs and --validate go with Adam, which takes a step for each batch. Drop --method.")
    if given["--lr"] and given["--method"] not in (None, "adam"):
        raise UsageError("--lr is Adam's learning rate, and the other methods choose their own steps.")


def _evaluate(given: Arguments, namespace: dict[str, Any], declared: Sequence[Path]) -> None:
    """Put values in place of the expressions that are worked out once."""

    def value(flag: str, text: Any) -> Any:
        try:
            found = eval(text, namespace) if isinstance(text, str) else text
        except Exception as error:
            raise UsageError(f"{flag} can't work out {text}: {type(error).__name__}: {error}") from None
        if found is None:
            raise UsageError(f"{flag} needs numbers, but {text} is None.")
        return copy.deepcopy(found) if hasattr(found, "dtype") else found  # it may be a parameter's memory

    if given["--noise"]:
        names = {node.id for node in ast.walk(ast.parse(given["--noise"])) if isinstance(node, ast.Name)}
        if read := names.intersection(path[0] for path in declared):
            print(f"note: --noise is worked out once, so it keeps the start of {min(read)}.", file=sys.stderr)
        given["--noise"] = value("--noise", given["--noise"])
    if given["--bounds"]:
        given["--bounds"] = [(path, *(value("--bounds", end) for end in ends)) for path, *ends in given["--bounds"]]


def _set_aside(given: Arguments) -> None:
    """Hints advise adding an estimator, so the flags that it has no use for are noted, and not refused."""
    estimator = given["--estimator"]
    idle = {
        "--check": "finite differences of single runs can't confirm an estimate",
        "--compile": "the runs of an estimate are not replayed",
        "--errors": "standard errors need second derivatives, and an estimate has none",
    }
    if given["--method"] == "lsq" or (given["--method"] == "lbfgs" and estimator != "exact"):
        idle["--method"] = f"{given['--method']} can't work with such an estimate, so the fit takes the default"
    if estimator == "jump":
        idle["--seed"] = "it draws nothing itself"
    if estimator in ("exact", "jump"):
        idle |= dict.fromkeys(["--samples"] if given["--over"] else ["--samples", "--cluster"], "it takes no samples")
    for flag, why in idle.items():
        if given.drop(flag):
            print(f"note: {flag} has no effect beside --estimator {estimator}: {why}.", file=sys.stderr)


def surveyed(
    given: Arguments, cell: Cell, declared: Sequence[Path] | None, recorder: Recorder
) -> tuple[Survey, Sequence[Path] | None]:
    """What earlier cells have to do with this one, and the parameters' paths."""
    constant, over = given["--constant"] or [], given["--over"]
    for path in constant:
        if path[0] not in cell.namespace:
            raise UsageError(f"--constant names {path[0]}, and there is no such variable.")
        if any(each[: len(path)] == path for each in declared or ()):
            raise UsageError(f"{paths.spell(path)} can't be both a parameter and --constant.")
    found = declared or [(name,) for name in cell.inputs() if (name,) not in constant and name not in (over or [()])[0]]
    leaves = Parameters(cell.namespace, found, automatic=declared is None).leaves
    with recorder.present() as reader:
        made = survey(reader, cell, leaves, constant, over, bool(given["--upstream"]))
    fixed = declared is None and leaves and (constant or made.cell is not cell)
    return made, [leaf.path for leaf in leaves] if fixed else declared


def objective_for(given: Arguments, cell: Cell, declared: Sequence[Path] | None, meter: Meter) -> Objective:
    _check_flags(given)
    _evaluate(given, cell.namespace, declared or ())
    if given["--estimator"]:
        _set_aside(given)
    objective = _estimator(given, cell, declared) if given["--estimator"] else _direct(given, cell, declared)
    if given["--over"]:
        from diffmagic.batches import Batched

        if clash := {path[0] for path in declared or ()}.intersection(given["--over"][0]):
            raise UsageError(f"{min(clash)} can't be both a parameter and a name of --over.")
        objective = Batched(objective, *given["--over"])
    objective.meter = meter
    if isinstance(objective, Repeated) and given["--cluster"]:
        objective.workers = _cluster(given["--cluster"], cell.namespace)
    return objective


def _direct(given: Arguments, cell: Cell, declared: Sequence[Path] | None) -> Objective:
    if given["--compile"] or (given.magic == "fit" and not given["--no-compile"] and available()):
        return Replayed(cell, declared, given["--device"], unasked=not given["--compile"])
    return Objective(cell, declared, given["--device"])


def _estimator(given: Arguments, cell: Cell, declared: Sequence[Path] | None) -> Objective:
    from diffmagic.estimate import Exact, Jump, Score, Smooth

    estimator = {"exact": Exact, "jump": Jump, "score": Score, "smooth": Smooth}[given["--estimator"]](
        cell, declared, given["--device"]
    )
    estimator.seed = given["--seed"]
    estimator.samples = given["--samples"] or (_FIT_SAMPLES if given.magic == "fit" else estimator.samples)
    if isinstance(estimator, Smooth):
        estimator.sigma, estimator.bounds = given["--sigma"], given["--bounds"] or ()
    return estimator


def _cluster(text: str, namespace: dict[str, Any]) -> Any:
    try:
        client = eval(text, namespace)
    except (NameError, SyntaxError, AttributeError):
        client = None
    if not all(hasattr(client, name) for name in ("scatter", "nthreads")):
        raise UsageError(
            f"--cluster needs a dask.distributed.Client, and {text} isn't one. In an earlier cell: "
            "from dask.distributed import Client; client = Client(). For Dask, pip install 'dask[distributed]'."
        )
    from diffmagic.batches.cluster import Cluster

    return Cluster(client)


def fit_plan(given: Arguments, announce: Callable[..., None]) -> Any:
    from diffmagic.fitting.plan import Plan

    flags = (given["--method"], given["--steps"], given["--lr"], bool(given["--maximize"]), bool(given["--errors"]))
    data = given["--noise"], given["--robust"], given["--subject-to"] or ()
    passes = given["--epochs"], given["--validate"]
    return Plan(announce, *flags, given["--bounds"] or (), bool(given["--strict"]), *data, *passes)
