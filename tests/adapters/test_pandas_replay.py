"""Cells that use pandas under `--compile`: a replay gives what the plain cell would, or the cell runs as usual."""

import numpy as np
import pytest

from tests.notebook import differences
from tests.rules.replay import check_replay, record
from tests.rules.tester import INPUTS, compile_expression, names_in

pd = pytest.importorskip("pandas")
pytest.importorskip("numba")

SETUP = """
import pandas as pd
table = pd.DataFrame({"t": np.arange(1.0, 7), "y": [0.5, np.nan, 1.5, 2, -0.7, 0.2], "who": list("uvuwvu")})
weights = pd.Series([1.0, 2, 3], list("uvw"))
w = np.array([0.3, 0.8])
"""
SCOPE = {}
exec(SETUP, {"np": np}, SCOPE)


class Compiled:
    """A cell's compiled function, beside the plain cell."""

    def __init__(self, nb, body):
        self.nb = nb
        nb.run(f"{SETUP}\ndef cell(w):\n    print(end='.')\n    {body}")
        nb.run("%%grad w --quiet --function f --compile\ncell(w)")
        nb.run("f.grad()")

    def replays(self, *w):
        """Whether the cell's own code wasn't run. Either way, the answer must be the plain cell's."""
        found = self.nb.run(f"f.grad(w=np.array({w}))")
        silent = "." not in self.nb.printed.partition("Out")[0]
        assert found.value == pytest.approx(self.nb["cell"](np.array(w)), rel=1e-12)
        np.testing.assert_allclose(found["w"], differences(self.nb["cell"], w), rtol=1e-6, atol=1e-8)
        return silent


@pytest.mark.parametrize(
    "body",
    [
        "return sum(((w[0] * np.exp(-w[1] * rows.t) - rows.y) ** 2).sum() for _, rows in table.groupby('who'))",
        "table['fit'] = table.y * w[0] + table.t ** w[1]; return table.groupby('who').fit.mean().std()",
    ],
)
def test_a_replay_with_missing_data(nb, body):
    assert Compiled(nb, body).replays(-1.2, 0.4)


def test_every_change_to_a_table_is_noticed(nb):
    cell = Compiled(nb, "return ((table.t * w[0] + w[1]).groupby(table.who, observed=True).sum() ** 2 * weights).sum()")
    for change in (
        "table.loc[2, 't'] = 9.0",
        "table.loc[0, 'who'] = 'w'",
        "table['t'] = table.t.astype(int)",
        "table['t'] = table.t.to_numpy().view(float)",
        "table['t'] = np.arange(6.0)",
        "table['who'] = table.who.astype('category')",
        "table['who'] = table.who.cat.rename_categories(list('vwu'))",
        "weights.index = list('wvu')",
        "table.columns = ['y', 't', 'who']",
    ):
        assert cell.replays(0.5, 0.1)
        nb.run(change)
        assert not cell.replays(0.5, 0.1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "body",
    [
        "return np.log(table.t - w[0]).mean() * w[1]",
        "return w[1] * (table.t * w[0])[table.t > w[0]].sum()",
    ],
)
def test_rows_that_come_and_go_with_the_parameters(nb, body):
    cell = Compiled(nb, body)
    assert cell.replays(0.6, 0.1)
    assert not cell.replays(2.5, 0.1)
    assert not cell.replays(0.6, 0.1)


def test_objects_in_cells_are_refused(nb):
    nb.run("class Gain:\n    def of(self):\n        return gain\ngain = 1.0")
    nb.run(f"{SETUP}\ntable['gain'] = Gain()")
    nb.run("%%grad w --quiet --function f --compile\nw.sum() * table.gain[0].of()")
    assert [finding.kind for finding in nb["f"].grad().findings] == ["eager"]


def recorded(expression):
    names = names_in(expression)
    return compile_expression(expression, names, SCOPE), [INPUTS[name] for name in names]


@pytest.mark.parametrize(
    "expression",
    [
        "(table.y - x).clip(s, t / 3).cumsum().values",
        "table.t.add(x + holes, fill_value=s).diff().var()",
        "table.assign(p=x).dropna().iloc[1:].groupby('who').p.transform('mean').to_numpy()",
        "table.who.map(pd.Series(v, weights.index)).where(table.y > 0, s).rolling(2).mean().max()",
        "np.concatenate([rows.t * rows.p for _, rows in table.assign(p=x).groupby('who')])",
        "table.apply(lambda row: row.t * s, axis=1).sum() * len(table.columns.unique())",
    ],
)
def test_a_recording_keeps_no_values(expression):
    assert record(*recorded(expression)) is not None
    check_replay(*recorded(expression))


@pytest.mark.parametrize(
    "expression",
    [
        "table.assign(p=x).sort_values('p').t.values * x",
        "table.assign(p=x).merge(table, left_on='p', right_on='y').p.sum()",
        "(table.t * s).map({2.0: 1.0}).sum() + s",
        "(table.t * s).replace(2.0, 0.0).sum()",
        "(table.t.astype(int).shift(fill_value=s * 0)).sum()",
        "table.sample(3).t.sum() * s",
        "table.query('t > 2').t.sum() * s",
        "table.t.map(np.random.normal).sum() * s",
        "(table.t * s).skew()",
    ],
)
def test_what_goes_by_values_is_refused(expression):
    assert record(*recorded(expression)) is None
