"""A magic's body as a `Cell` whose lines are numbered as the editor numbers them."""

import io
import linecache
import re
import tokenize
from typing import Any

from diffmagic.capture.programs import Cell
from diffmagic.model.findings import DiffmagicError, Finding, Span


class Sources:
    """Knows which cell each file name stands for."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.raw = ""
        self._counts: dict[str, tuple[int, int]] = {}

    def before_cell(self, info: Any) -> None:
        self.raw = info.raw_cell or ""

    def name(self, filename: str) -> tuple[str, int] | None:
        """ "Cell In[n]" and the number of blank lines that IPython took off its top."""
        if filename in self._counts:
            return f"Cell In[{self._counts[filename][0]}]", self._counts[filename][1]
        text, history = "".join(linecache.getlines(filename)).strip(), self.shell.history_manager
        for count in reversed(range(1, len(history.input_hist_parsed))) if text else ():
            if history.input_hist_parsed[count].strip() == text:
                return f"Cell In[{count}]", leading_blanks(history.input_hist_raw[count])
        return ("an earlier cell", 0) if "ipykernel_" in filename or filename.startswith("<ipython") else None

    def register(self, count: int, blanks: int, source: str) -> str:
        """The file name for some code of a cell, which has that many `blanks` above it."""
        filename: str = self.shell.compile.cache(source, count)
        self._counts[filename] = count, blanks
        return filename

    def cell(self, magic: str, body: str, watching: bool, inline: bool = False) -> Cell:
        """`inline` is for a line magic, whose body is on the magic's own line."""
        lines = self.raw.splitlines()
        pattern = rf"%{magic}\b.*{re.escape(body)}" if inline else rf"^\s*%%{magic}\b"
        at = next((i for i, line in enumerate(lines) if re.search(pattern, line)), 0)
        skipped = at if inline else at + 1 + leading_blanks(body)
        top = [""] * skipped if inline else [""] * at + [f"# %%{magic}"] + [""] * (skipped - at - 1)
        source = "".join(f"{line}\n" for line in top) + self.shell.transform_cell(body)
        count = self.shell.displayhook.prompt_count
        filename = self.register(count, 0, source)
        try:
            return Cell(source, filename, self.shell.user_ns, watching, skipped + 1)
        except SyntaxError as error:
            number = error.lineno or skipped + 1
            text, start = linecache.getline(filename, number).rstrip(), max((error.offset or 1) - 1, 0)
            end = (error.end_offset or 0) - 1 if error.end_lineno == number else len(text)
            span = Span(f"Cell In[{count}]", number, None, text, start, max(end, start + 1))
            hint = "await it in an earlier cell" if "'await'" in error.msg else ""
            raise DiffmagicError(Finding(type(error).__name__, "error", (), error.msg, hint, "", (span,))) from None


def leading_blanks(text: str) -> int:
    return text[: len(text) - len(text.lstrip())].count("\n")


def ends_in_semicolon(source: str) -> bool:
    layout = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)
    tokens = [token for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type not in layout]
    return bool(tokens) and tokens[-1].string == ";"
