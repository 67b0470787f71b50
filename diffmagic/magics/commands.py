"""`%params`, `%%grad`, `%grad`, `%%fit` and `%%uncertainty`."""

import contextlib
import dataclasses
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display
from traitlets import Int, List, Unicode, observe

from diffmagic.api.function import CellFunction
from diffmagic.capture.code.hooks import forget_routes
from diffmagic.capture.state.parameters import Parameters
from diffmagic.core.limits import LIMITS, Limits
from diffmagic.core.packages import FOLLOWED
from diffmagic.core.positions import USER_FILES
from diffmagic.display.describe import SETTINGS, Settings
from diffmagic.magics.arguments import Arguments, usage
from diffmagic.magics.cells import Sources, ends_in_semicolon
from diffmagic.magics.errors import presented
from diffmagic.magics.history import Recorder
from diffmagic.magics.plans import fit_plan, objective_for, surveyed
from diffmagic.magics.progress import Meter
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.model.paths import Path
from diffmagic.model.results import Fit, Gradients, Listing, Remarks
from diffmagic.model.uncertainty import Uncertainty
from diffmagic.run.check import checked
from diffmagic.run.objective import Objective
from diffmagic.run.outputs import allow_outputs, by_output
from diffmagic.run.recording import one_at_a_time
from diffmagic.upstream.prelude import Extended
from diffmagic.upstream.survey import Survey

_SETTINGS = {name if name == "tape_budget" else f"max_{name}": name for name in vars(LIMITS)}


def _limit(default: int, meaning: str) -> Any:
    return Int(default, min=1, help=meaning).tag(config=True)


@magics_class
class DiffMagics(Magics):
    max_steps = _limit(Limits.steps, "The most steps that one run may record.")
    max_tape_bytes = _limit(Limits.tape_bytes, "About the most memory that one run may keep for its gradient.")
    tape_budget = _limit(Limits.tape_budget, "The bytes past which a run's values are computed again instead of kept.")
    max_depth = _limit(Limits.depth, "The deepest nesting of containers in a parameter.")
    max_jacobian = _limit(Limits.jacobian, "The most entries in a Jacobian or a Hessian.")
    max_numeric = _limit(Limits.numeric, "The most input entries of a call that gets finite differences.")
    max_outcomes = _limit(Limits.outcomes, "The most outcomes that --estimator exact goes through.")
    max_rows = _limit(Settings.rows, "The most rows in a table.")
    follow = List(Unicode(), help="Installed packages to trace like your own code.").tag(config=True)
    leave_alone = List(Unicode(), help="Installed packages or modules never to follow.").tag(config=True)

    def __init__(self, shell: Any, declared: list[Path]) -> None:
        super().__init__(shell)
        self.declared, self.sources = declared, Sources(shell)
        self.recorder = Recorder(shell, self.sources)
        self._apply_settings()

    @observe(*_SETTINGS, "max_rows", "follow", "leave_alone")
    def _apply_settings(self, change: Any = None) -> None:
        for setting, name in _SETTINGS.items():
            setattr(LIMITS, name, getattr(self, setting))
        SETTINGS.rows = self.max_rows
        specs = filter(None, map(importlib.util.find_spec, self.follow))
        USER_FILES.follow(
            tuple(
                os.path.join(p, "") if s.submodule_search_locations else p
                for s in specs
                for p in s.submodule_search_locations or [s.origin or s.name]
            )
        )
        FOLLOWED.leave_alone(self.leave_alone)
        forget_routes()

    @property
    def _namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self.shell.user_ns  # type: ignore[union-attr]
        return namespace

    @no_var_expand
    @line_magic
    @one_at_a_time
    def params(self, line: str) -> Listing:
        """Declare the parameters that %%grad and %%fit use, and show them.

            %params W b model.K p['w'] bs[-1]

        Containers and objects are walked to their arrays and numbers. Alone, %params shows what is declared.
        --remove also takes patterns, such as '*.eps'.
        """
        given = Arguments("params", line)
        if sum(bool(given[flag]) for flag in ("--add", "--remove", "--clear")) > 1:
            raise UsageError("Give only one of --add, --remove and --clear.")
        if given.patterns and not given["--remove"]:
            raise UsageError(f"{given.patterns[0][:40]} is a pattern, and only --remove takes those.")
        if (given["--add"] or given["--remove"]) and not (given.paths or given.patterns):
            raise UsageError("Name the paths to add or remove.")
        if given["--clear"] and given.paths:
            raise UsageError("--clear takes no paths. To take some out, use --remove.")
        declared = given.paths if given.paths or given["--clear"] else self.declared
        with presented(self.shell):
            if given["--remove"]:
                declared = self._without(given.paths, given.patterns)
            elif given["--add"]:
                declared = [*self.declared, *(path for path in given.paths if path not in self.declared)]
            parameters = Parameters(self._namespace, declared)
        self.declared[:] = declared
        return Listing(parameters.values(), parameters.skipped)

    def _without(self, removed: list[Path], patterns: list[str]) -> list[Path]:
        """The declared paths less some. Removing part of a container leaves its other leaves declared."""
        declared = list(self.declared)
        for path in removed:
            kept = [each for each in declared if each[: len(path)] != path]
            if len(kept) == len(declared):
                gone = set(Parameters(self._namespace, [path]).values())
                kept = []
                for each in declared:
                    leaves = Parameters(self._namespace, [each]).leaves
                    others = [leaf.path for leaf in leaves if leaf.name not in gone]
                    kept += [each] if len(others) == len(leaves) else others
                if kept == declared:
                    raise DiffmagicError(f"{paths.spell(path)} is not declared, so it can't be removed.")
            declared = kept
        return _unmatched(self._namespace, declared, patterns) if patterns else declared

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @one_at_a_time
    def grad(self, line: str, cell: str | None = None, local_ns: Any = None) -> Gradients | None:
        """Run a cell, and give the gradient of its last expression for each parameter.

            %%grad [PATH...] [flags]
            %grad [flags] EXPRESSION

        Paths replace those declared by %params. With neither, the parameters are the floats that the cell reads.
        The result is bound to `grads`.
        """
        given = Arguments("grad", line, expression=cell is None)
        if cell is None and not given.rest:
            raise UsageError("%grad needs an expression. For a whole cell, put %%grad on its first line.")
        with self._running(given, given.rest if cell is None else cell, cell is None) as (objective, _, survey):
            if local_ns is not self._namespace and (local := set(local_ns or ()).intersection(objective.cell.names)):
                raise DiffmagicError(
                    f"%grad sees only the notebook's variables, and {min(local)} is local to a function. "
                    "Inside a function, use diffmagic.grad."
                )
            as_jacobian, put_back = bool(given["--jacobian"]), survey.kept()
            if as_jacobian:
                allow_outputs(objective)
            try:
                result = checked(objective, as_jacobian) if given["--check"] else objective.gradients(True, as_jacobian)
            finally:
                put_back()
            result._details.rerun = survey.remarks
            return self._deliver(given, objective, by_output(objective, result), "grads")

    @no_var_expand
    @line_cell_magic
    @one_at_a_time
    def fit(self, line: str, cell: str | None = None) -> Fit | None:
        """Minimise a scalar cell, or the sum of squares of an array cell, and keep the best parameters.

            %%fit [PATH...] [flags]

        The result is bound to `fit`, and `fit.undo()` restores the starting values.
        """
        from diffmagic.fitting.job import run_fit  # SciPy's optimisers are slow to import

        given = Arguments("fit", line)
        if cell is None:
            raise UsageError("%%fit is a cell magic: put it on the first line of the cell that computes the loss.")
        if not given.paths and not self.declared:
            raise UsageError(
                "%%fit changes its parameters, so name them: %%fit a b, or %params a b in an earlier cell."
            )

        def announce(warnings: tuple[Finding, ...]) -> None:
            if warnings and given["--strict"]:
                raise DiffmagicError(warnings[0])
            if warnings:
                display(Remarks(warnings))

        with self._running(given, cell, False) as (objective, meter, survey):
            put_back = survey.kept()
            outcome, interrupt = run_fit(objective, fit_plan(given, announce), meter)
            if isinstance(survey.cell, Extended):
                _bring_up_to_date(outcome, survey, put_back, bool(interrupt or given["--over"]))
            meter.close()
            if interrupt is None:
                return self._deliver(given, objective, outcome, "fit")
            given.drop("--strict")  # the cell fails anyway, and the work so far is worth keeping
            self._deliver(given, objective, outcome, "fit")
            display(outcome)
            raise interrupt

    @no_var_expand
    @line_cell_magic
    @one_at_a_time
    def uncertainty(self, line: str, cell: str | None = None) -> Uncertainty | None:
        """Carry the standard uncertainties of some inputs to the cell's result: a number, an array, or a dict of them.

            %%uncertainty [PATH=SIGMA...] [--from FIT] [flags]

        SIGMA is an expression or a percentage. The result is bound to `uncertainty`.
        """
        from diffmagic.uncertainty import Inputs, Request, propagate  # SciPy's sparse arrays are slow to import

        given = Arguments("uncertainty", line)
        if cell is None:
            raise UsageError("%%uncertainty is a cell magic: put it on the first line of the cell with the formula.")
        if not given.sigmas and not given["--from"]:
            raise UsageError("Name the uncertain inputs: %%uncertainty V=0.01 I=2%, or %%uncertainty --from fit.")
        if given["--seed"] is not None and not given["--samples"]:
            raise UsageError("--seed has no effect without --samples.")
        with presented(self.shell), contextlib.closing(Meter(self.shell)) as meter:
            inputs = Inputs(Request(given.sigmas, given["--correlation"] or (), given["--from"]), self._namespace)
            self._check_names(given, inputs.declared)
            survey, _ = surveyed(given, self.sources.cell(given.magic, cell, False), inputs.declared, self.recorder)
            objective, put_back = Objective(survey.cell, inputs.declared), survey.kept()
            objective.meter = meter
            try:
                result = propagate(objective, inputs, given["--samples"], given["--seed"])
            finally:
                put_back()
            result._budget.rerun = survey.remarks
            return self._deliver(given, objective, result, "uncertainty")

    def _check_names(self, given: Arguments, declared: Sequence[Path] | None) -> None:
        for flag in ("-o", "--function"):
            if any(path[0] == given[flag] for path in declared or ()):
                raise UsageError(f"{flag} {given[flag]} would overwrite that parameter. Choose another name.")
            if isinstance(self._namespace.get(given[flag]), ModuleType):
                raise UsageError(f"{flag} {given[flag]} would overwrite that module. Choose another name.")

    @contextlib.contextmanager
    def _running(self, given: Arguments, body: str, inline: bool) -> Iterator[tuple[Objective, Meter, Survey]]:
        declared: Sequence[Path] | None = given.paths or list(self.declared) or None
        self._check_names(given, declared)
        with presented(self.shell), contextlib.closing(Meter(self.shell)) as meter:
            cell = self.sources.cell(given.magic, body, bool(given["--lines"]), inline)
            survey, declared = surveyed(given, cell, declared, self.recorder)
            yield objective_for(given, survey.cell, declared, meter), meter, survey

    def _deliver(self, given: Arguments, objective: Objective, result: Any, default: str) -> Any:
        warnings = tuple(finding for finding in result.findings if finding.severity == "warning")
        if given["--strict"] and warnings:
            if isinstance(result, Fit):
                result.undo()
                hint = f"--strict put the starting values back; {warnings[0].hint}"
                raise DiffmagicError(dataclasses.replace(warnings[0], hint=hint))
            raise DiffmagicError(warnings[0])
        held = self._namespace.get(default, result)
        if given["-o"] or type(held).__name__ == type(result).__name__:
            self._namespace[given["-o"] or default] = result
        else:
            print(
                f"note: `{default}` holds something else, so it was left alone. Name the result with -o NAME.",
                file=sys.stderr,
            )
        if given["--function"]:
            function = CellFunction(objective, bool(given["--jacobian"]), bool(given["--strict"]))
            self._namespace[given["--function"]] = function
        if given["--plot"]:
            display(result.plot())
        if not (given["--quiet"] or ends_in_semicolon(objective.cell.source)):
            return result
        if unseen := tuple(finding for finding in warnings if finding not in getattr(result, "_announced", ())):
            display(Remarks(unseen))
        return None


def _unmatched(namespace: dict[str, Any], declared: list[Path], patterns: list[str]) -> list[Path]:
    """The declared paths less all that the patterns match, or that lies inside a match. Brackets are not wildcards."""
    wild = {"*": ".*", "?": ".", '"': "['\"]"}
    forms = {text: re.compile("".join(wild.get(c, re.escape(c)) for c in text)) for text in patterns}
    idle = dict.fromkeys(patterns)

    def matches(path: Path) -> bool:
        starts = [paths.spell(path[:end]) for end in range(1, len(path) + 1)]
        found = [text for text, form in forms.items() if any(map(form.fullmatch, starts))]
        for text in found:
            idle.pop(text, None)
        return bool(found)

    kept: list[Path] = []
    for each in declared:
        if matches(each) and each[0] not in namespace:
            continue
        leaves = Parameters(namespace, [each]).leaves
        others = [leaf.path for leaf in leaves if not sum(map(matches, (each, leaf.path, *leaf.aliases)))]
        kept += [each] if len(others) == len(leaves) else others
    if idle:
        raise DiffmagicError(f"No declared parameter matches {next(iter(idle))}. To see them all, run %params.")
    return kept


def _bring_up_to_date(outcome: Fit, survey: Survey, put_back: Callable[[], None], lacks_last_run: bool) -> None:
    """A fit leaves the values that `--upstream` follows at the fitted parameters, and its `undo` takes that back."""
    if lacks_last_run:
        survey.cell.prepare(False)  # type: ignore[attr-defined]
    undo = outcome._undo

    def undo_all() -> None:
        put_back()
        undo()

    outcome._undo, outcome._rerun = undo_all, survey.remarks


for _name in ("params", "grad", "fit", "uncertainty"):
    _method = getattr(DiffMagics, _name)
    _method.__doc__ = f"{inspect.cleandoc(_method.__doc__)}\n\n{usage(_name)}"
