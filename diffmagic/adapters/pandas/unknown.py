"""For a version of pandas that fails its probe: each traced value that meets a table is reported."""

import functools
from typing import Any

import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas.numbering import columns
from diffmagic.core.adoption import Adapter, adapt, adopt
from diffmagic.core.tape import open_tape
from diffmagic.dispatch.effects import known_memory, require, steps_in
from diffmagic.dispatch.escapes import assume_used, escape
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.registry import implements


def _adopt(table: Any) -> Any:
    """A column may be a parameter's memory."""
    arrays = [column.to_numpy() for column in columns(table)]
    if sources := steps_in([adopt(array) for array in arrays if known_memory(array)]):
        assume_used(open_tape(), escape(open_tape(), "pandas", sources, None, compat.TABLES.why))
    return table


implements(pd.Series, pd.DataFrame)(lambda *args, **kwargs: require(compat.TABLES))
adapt([pd.Series, pd.DataFrame], Adapter(functools.partial(call_foreign, why=compat.TABLES.why), _adopt))
