"""An in-process IPython shell with the extension loaded, for tests."""

import contextlib
import io
import re
import sys
import textwrap
from unittest import mock

import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class Notebook:
    def __enter__(self):
        self._main = sys.modules["__main__"]
        self.shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        sys.modules["__main__"] = self.shell.user_module
        with mock.patch("gc.collect"):  # it would take longer than most tests
            self.shell.reset()
        self.shell.user_module.__spec__ = None  # as in a kernel; starting a process looks it up
        self.printed = ""
        self.run("%reload_ext diffmagic\n%params --clear\nimport math\nimport numpy as np")
        return self

    def __exit__(self, *_):
        magics = self.shell.magics_manager.registry.get("DiffMagics")
        for name in magics.trait_names(config=True) if magics else ():
            setattr(magics, name, magics.trait_defaults(name))
        self.shell.config.pop("DiffMagics", None)
        sys.modules["__main__"] = self._main

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def attempt(self, source):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            outcome = self.shell.run_cell(textwrap.dedent(source).removeprefix("\n"), store_history=True)
        self.printed = re.sub(r"\x1b\[[0-9;]*m", "", printed.getvalue())
        return outcome

    def run(self, source):
        """Run a cell, and return its output."""
        outcome = self.attempt(source)
        outcome.raise_error()
        return outcome.result

    def error(self, source):
        outcome = self.attempt(source)
        assert not outcome.success
        return outcome.error_before_exec or outcome.error_in_exec

    def grad(self, setup, line, body):
        self.run(setup)
        return self.run(f"%%grad {line}\n{textwrap.dedent(body).strip()}")


def kinds(result, severity="warning"):
    return sorted({finding.kind for finding in result.findings if finding.severity == severity})


def differences(function, x, step=1e-6):
    """The gradient of a scalar function of a real array, by central differences."""
    x = np.asarray(x, float)
    ways = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + way) - function(x - way)) / (2 * step) for way in ways], x.shape)
