"""Showing an error so that it stops Run All and has only the user's frames."""

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from diffmagic.core.device import explain
from diffmagic.core.positions import OWN, USER_FILES
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.results import Remarks


@contextlib.contextmanager
def presented(shell: Any) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except DiffmagicError as error:
        text = str(error) if error.finding else f"{type(error).__name__}: {error}"
        if error.finding and hasattr(shell, "kernel"):
            display(Remarks((error.finding,)))
            text = f"{type(error).__name__}: {error.finding.message}"
        error._render_traceback_ = lambda: [text]  # type: ignore[attr-defined]
        raise
    except (Exception, KeyboardInterrupt) as error:
        if advice := explain(error):
            error.add_note(advice)
        _trim(shell, error)
        raise


def _trim(shell: Any, error: BaseException) -> None:
    trimmed = _users_frames(error.__traceback__)
    if trimmed is None and not isinstance(error, KeyboardInterrupt):
        return  # the fault is not in the user's code, and the whole traceback is wanted in a report
    earlier, seen = error.__cause__ or error.__context__, {id(error)}
    while earlier is not None and id(earlier) not in seen:
        seen.add(id(earlier))
        earlier.__traceback__ = _users_frames(earlier.__traceback__)
        earlier = earlier.__cause__ or earlier.__context__

    def render() -> list[str]:
        if trimmed is None:
            return [type(error).__name__]
        lines: list[str] = shell.InteractiveTB.structured_traceback(
            type(error), error.with_traceback(trimmed), trimmed, tb_offset=0
        )
        return lines

    error._render_traceback_ = render  # type: ignore[attr-defined]


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """From the first of the user's frames on, without our own."""
    kept: list[TracebackType] = []
    while traceback is not None:
        filename = traceback.tb_frame.f_code.co_filename
        if USER_FILES[filename] or (kept and not filename.startswith(OWN)):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
