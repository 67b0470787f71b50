"""Tab completion of the magics' flags, their choices and the names that can be parameters."""

import re
from typing import Any

from IPython.core import completer

from diffmagic.capture.state.parameters import is_container, number_kind
from diffmagic.magics.arguments import FLAGS

_MAGIC = re.compile(rf"\s*%%?({'|'.join(FLAGS)})\s")


def suggestions(namespace: dict[str, Any], line: str) -> list[str] | None:
    """Whole words for the end of `line`, or None where Python's own completion should serve."""
    magic = _MAGIC.match(line)
    if magic is None:
        return None
    *_, before, word = re.split(r"[\s,]+", line)
    flags = FLAGS[magic[1]]
    if word.startswith("-"):
        options = list(flags)
    elif before in flags and flags[before].choices:
        options = list(flags[before].choices)
    elif re.fullmatch(r"\w*", word) and (magic[1] == "params" or "%%" in magic[0]) and before != "--cluster":
        options = [
            k
            for k, v in namespace.items()
            if k[0] != "_" and k not in ("In", "Out") and (number_kind(v) or is_container(v))
        ]
    else:
        return None
    return [option for option in options if option.startswith(word)]


class Completion:
    """Adds the suggestions to a shell, and takes them away again."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.matcher: Any = None
        if hasattr(completer, "context_matcher"):
            self.matcher = completer.context_matcher(identifier="diffmagic")(lambda context: self._match(context))
            shell.Completer.custom_matchers.insert(0, self.matcher)
        else:  # IPython 7
            shell.set_hook("complete_command", lambda _, event: self._complete(event), re_key=_MAGIC.pattern)

    def _match(self, context: Any) -> dict[str, Any]:
        line = context.text_until_cursor
        found = suggestions(self.shell.user_ns, line)
        fragment = re.split(r"[\s,]+", line)[-1]
        words = [completer.SimpleCompletion(word, type="param") for word in found or ()]
        return {"completions": words, "suppress": bool(found), "matched_fragment": fragment}

    def _complete(self, event: Any) -> list[str]:
        line = event.text_until_cursor
        typed = len(re.split(r"[\s,]+", line)[-1]) - len(event.symbol)
        return [word[typed:] for word in suggestions(self.shell.user_ns, line) or ()]

    def remove(self) -> None:
        if self.matcher is not None:
            self.shell.Completer.custom_matchers.remove(self.matcher)
        else:
            self.shell.strdispatchers["complete_command"].regexs.pop(_MAGIC.pattern, None)
