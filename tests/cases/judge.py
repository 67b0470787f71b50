"""Runs a case through the magics, and names the outcome."""

import importlib.metadata
import signal
import warnings
from typing import NamedTuple

import numpy as np
from IPython.core.error import UsageError

from diffmagic.core.values import is_traced
from diffmagic.model.findings import DiffmagicError
from tests.cases import plain
from tests.notebook import Notebook

OUTCOMES = ("right", "numeric", "explained", "false alarm", "crashed", "silent", "skipped")
REPLAY_OUTCOMES = ("right", "not replayed", "not comparable", "crashed", "silent", "skipped")
SECONDS = 120


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def judge(nb, case, quick=False, replay=False):
    """`quick` takes a tenth of the samples, and finite differences in one direction."""
    if "needs" in case and not any(importlib.metadata.distributions(name=case["needs"])):
        return Verdict("skipped", f"needs {case['needs']}")
    if "call" in case:
        case = plain.with_parameters(case)
    for source in plain.earlier_cells(case):
        nb.run(source)
    if replay:
        return _replay(nb, case)
    return _fit(nb, case) if _is_fit(case) else _gradient(nb, _fewer_samples(case) if quick else case, quick)


def judge_alone(case, replay):
    """For a process of its own, which ends if the case hangs."""
    signal.alarm(SECONDS)
    warnings.simplefilter("ignore")
    try:
        with Notebook() as nb:
            return judge(nb, case, replay=replay)
    except Exception as error:
        return Verdict("crashed", repr(error))


def _is_fit(case):
    return "values" in case or "at_most" in case


def _fewer_samples(case):
    if "options" in case:
        case = case | {"options": case["options"].replace("4000", "400").replace("8000", "800")}
    return case | {"max_stderr": case["max_stderr"] * 10**0.5} if "max_stderr" in case else case


def _attempt(nb, magic, case, flags=""):
    """The error that stops the cell, if any."""
    outcome = nb.attempt(f"%%{magic} {case['params']} --quiet {case.get('options', '')} {flags}\n{case['cell']}")
    return outcome.error_before_exec or outcome.error_in_exec


def _stopped(error):
    return Verdict("explained" if isinstance(error, DiffmagicError | UsageError) else "crashed", repr(error))


def _warnings(result, excused=""):
    return [f for f in result.findings if f.severity == "warning" and f.kind not in excused.split("|")]


def _reported(findings, want):
    return all(
        any(
            f.kind in want["kind"].split("|") and name in f.params and want.get("at", "") in (f.source or "")
            for f in findings
        )
        for name in want["param"].split()
    )


def _gradient(nb, case, quick):
    want = case.get("finding")
    must_stop = want is not None and want["kind"] == "mutation"
    if (error := _attempt(nb, "grad", case)) is not None:
        finding = getattr(error, "finding", None)
        return Verdict("right") if must_stop and finding and _reported([finding], want) else _stopped(error)
    grads = nb["grads"]
    wrong = "explained" if _warnings(grads) else "silent"
    if left := [name for name, value in nb.shell.user_ns.items() if is_traced(value)]:
        return Verdict("crashed", f"{left} are still traced")
    if "options" not in case:
        value, printed = plain.evaluate(case["cell"], plain.fresh(case))
        if not np.allclose(grads.value, value, rtol=1e-9, atol=0, equal_nan=True) or printed not in nb.printed:
            return Verdict("silent", f"{grads.value} and {nb.printed!r}, where Python gives {value} and {printed!r}")
    if must_stop or (want and not _reported(grads.findings, want)):
        return Verdict(wrong, f"expected {want}, found {grads.findings}")
    if "or_finding" in case and _reported(_warnings(grads), case["or_finding"]):
        return Verdict("right")
    for path in case.get("gradient", {}):
        if fault := _fault(case, path, grads, quick):
            return Verdict(wrong, f"{path}: {fault}")
    if alarms := _warnings(grads, want["kind"] if want else case.get("may_warn", "")):
        return Verdict("false alarm", str(alarms[0]))
    notes = [f for f in grads.findings if f.kind == "numeric"]
    return Verdict("numeric", str(notes[0])) if notes else Verdict("right")


def _fault(case, path, grads, quick):
    """What is wrong with one parameter's gradient, if anything."""
    if grads[path] is None:
        return "no gradient"
    leaf, got = np.asarray(eval(path, plain.fresh(case))), np.asarray(grads[path])
    if (got.shape, got.dtype) != (leaf.shape, leaf.dtype if leaf.dtype.kind in "fc" else float):
        return f"{got.dtype}{got.shape} for a parameter of {leaf.dtype}{leaf.shape}"
    estimated = "max_stderr" in case
    stderr = grads.stderr[path] if estimated else 0
    if estimated and not np.max(stderr) < case["max_stderr"]:
        return f"a standard error of {np.max(stderr)}"
    if (formula := case["gradient"][path]) != "fd":
        expected = np.asarray(eval(formula, plain.fresh(case)))
    elif estimated:
        ways = np.eye(leaf.size).reshape(leaf.size, *leaf.shape)
        expected = np.reshape([plain.slope(case, path, way) for way in ways], leaf.shape)
    else:
        ways = plain.directions(leaf, 1 if quick else 3)
        got, expected = np.transpose([(np.vdot(got, way).real, plain.slope(case, path, way)) for way in ways])
    tolerance = 1e-4 if quick or leaf.dtype == np.float32 else 2e-5
    if np.all(abs(got - expected) <= 4.5 * stderr + tolerance * np.max(np.abs(expected)) + 2e-7):
        return None
    return f"got {got}, expected {expected}"


def _fit(nb, case):
    if (error := _attempt(nb, "fit", case)) is not None:
        return _stopped(error)
    fit = nb["fit"]
    alarms = _warnings(fit, case.get("may_warn", ""))
    if alarms and case.get("or_warning"):
        return Verdict("right")
    wrong = "explained" if alarms else "silent"
    if not case.get("at_least", -np.inf) <= fit.value <= case.get("at_most", np.inf):
        return Verdict(wrong, f"a loss of {fit.value}")
    for key, found, tolerance in (
        ("values", fit.params, case.get("tol", 1e-5)),
        ("stderr", fit.stderr or {}, case.get("tol_stderr", 2e-3)),
    ):
        for path, expected in case.get(key, {}).items():
            got = found.get(path)
            if got is None or not np.allclose(got, expected, rtol=0, atol=tolerance * np.max(np.abs(expected))):
                return Verdict(wrong, f"{key} of {path}: got {got}, expected {expected}")
    return Verdict("false alarm", str(alarms[0])) if alarms else Verdict("right")


def _replay(nb, case):
    """A replay must give the eager gradient, at parameters that its recording hasn't seen."""
    if _is_fit(case) or "options" in case or _attempt(nb, "grad", case, "--function _eager") is not None:
        return Verdict("not comparable", "it fits, has flags or stops")
    if (error := _attempt(nb, "grad", case, "--compile --function _compiled")) is not None:
        return Verdict("crashed", repr(error))
    given = {name: nb.shell.user_ns.get(name) for name in case["params"].split()}
    moved = {
        name: value * 1.03
        for name, value in given.items()
        if isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind in "fc"
    }
    expected, again = nb["_eager"].grad(**moved), nb["_eager"].grad(**moved)
    if not np.array_equal(expected.value, again.value, equal_nan=True):
        return Verdict("not comparable", "two eager runs differ")
    nb["_compiled"].grad()  # this call records
    got = nb["_compiled"].grad(**moved)
    for path, want in expected.items():
        missing = [want is None, got[path] is None]
        if not (all(missing) if any(missing) else np.allclose(got[path], want, rtol=1e-5, equal_nan=True)):
            return Verdict("silent", f"{path}: got {got[path]}, expected {want}")
    notes = [f for f in got.findings if f.kind == "eager"]
    return Verdict("not replayed", str(notes[0])) if notes else Verdict("right")
