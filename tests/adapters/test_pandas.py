"""pandas objects as data and as holders of traced values."""

import collections
import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
from scipy import special, stats

import diffmagic
from diffmagic.capture.state.snapshot import Snapshot
from tests.rules.tester import INPUTS, check, compile_expression, names_in, project

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::diffmagic.GradientWarning", "ignore:The inplace keyword")


def frame():
    return pd.DataFrame(
        {
            "a": [1.0, 2.0, 4.0, -1.0, 0.5, 3.0],
            "b": [0.5, np.nan, 1.5, 2.0, -0.7, 0.2],
            "n": [0, 2, 1, 1, 3, 1],
            "g": list("uvuwvu"),
        },
        index=[10, 11, 12, 13, 14, 15],
    )


def labelled(values):
    return pd.Series(values, index=[10, 11, 12, 13, 14, 15], name="s")


def held(values):
    return frame().assign(p=values, q=values[::-1] ** 2 + np.array([0, 0, np.nan, 0, 0, 0]))


def timed(values):
    return pd.Series(values, pd.Timestamp("2020-01-01") + pd.to_timedelta([0, 1, 2, 5, 9, 10], "D"))


def numbers(result):
    """All the numbers in a result, leaving out the missing ones."""
    if isinstance(result, list | tuple):
        return np.concatenate([numbers(part) for part in result])
    if isinstance(result, pd.DataFrame):
        result = result.select_dtypes("number")
    flat = np.ravel(np.asarray(result, dtype=float))
    return flat[~np.isnan(flat)]


@dataclasses.dataclass
class Row:
    step: int
    loss: float


SCOPE = {"pd": pd, "df": frame(), "X": frame()[["a", "n"]].assign(c=1.0), "L": labelled, "H": held, "timed": timed}
SCOPE |= {"numbers": numbers, "special": special, "stats": stats, "copy": copy, "collections": collections, "Row": Row}

# These go through the whole tester.
THOROUGH = """
    df['a'] * v[0] + s - df['b']
    X @ v
    np.exp(L(x)).mean()
    H(x).groupby('g')['q'].transform('mean')
    L(x).rolling(3).std()
    L(x).ewm(alpha=s).mean()
    pd.DataFrame({'a': list(x), 'b': s}).sum()
    df['g'].map({'u': s, 'v': t, 'w': 1.0})
    df['a'].apply(lambda a: math.sin(a * s))
"""
ARITHMETIC = """
    v * X
    X / v
    x @ X
    X.dot(v)
    X.T @ L(x)[::-1]
    X @ pd.Series(v, ['c', 'a', 'n'])
    (X * s) @ B
    np.matmul(X, v)
    np.dot(X, v)
    s ** df['a']
    -L(x) + abs(L(y))
    L(x) % 0.3 + L(x) // 1
    L(x) * df['b'][::-1]
    L(x)[:4] - L(y)[2:]
    df['b'][1:] / L(x)
    X * pd.Series(v, ['n', 'z', 'a'])
    (X * s)[1:] + X[['n', 'a']]
    X.mul(x, axis=0)
    X.sub(L(x)[::-1], axis='index')
    L(x).rdiv(df['a'])
    L(x)[:4].add(L(y)[2:], fill_value=s)
    H(x).set_index(['g', 'n'])['p'].mul(pd.Series(v, list('wvu')), level='g')
    np.maximum(L(x), df['a'][::-1])
    np.add(df['a'], x)
    special.expit(X * s)
    np.where(df['a'] > 1, L(x), y)
    np.where(L(x) > 0, df['a'] * x, df['n'])
    np.clip(df['a'], -s, t)
    np.clip(L(x), -0.5, 0.2)
    np.clip(x, df['a'] - 2, 0.1)
    L(x).clip(lower=df['b'] - 1).abs()
    df['a'].clip(upper=t)
    L(x).round(1) * x
    np.column_stack([L(x), df['a']])
    np.array([L(x), L(y)])
    np.linalg.norm(L(x))
    np.average(df['a'], weights=L(p))
    np.nansum(L(x) * df['b'])
    np.diff(L(x))
    np.interp(df.index, np.arange(6) * 2.0 + 7.5, x)
    np.add.reduce(L(x))
    x[df['n']] * df['a']
    x[df['a'] > 1]
    y[L(x) > 0] * x[0]
    df['a'][x > 0] * y[0] * x[0]
    x.dot(df['a'])
    math.fsum(L(x)) + sum(L(y)) + max(L(y))
    df['a'].values * x + df['n'].to_numpy() * y
    L(x).values * L(y).to_numpy(dtype=float)
    H(x)[['a', 'p']].values
    H(x).values[:, 4].sum()
    L(x.astype(complex) * 1j).abs()
"""
MOVES = """
    pd.Series(x, index=df.index, dtype=float)
    pd.Series({'s': s, 't': t, 'one': 1})
    pd.Series(item * 2 for item in x)
    pd.DataFrame(M, columns=list('abcd')).T
    pd.DataFrame(zip(x, y))
    pd.DataFrame([{'a': s, 'b': 'text'}, {'a': 1, 'c': t}])
    pd.DataFrame([Row(0, s), Row(1, t)])
    pd.DataFrame(collections.defaultdict(list, a=[s, t]))
    pd.DataFrame.from_dict({'a': x, 'b': y}, orient='index')
    pd.DataFrame({'w': [x, x * y]})['w'][1]
    df.assign(c=lambda d: d.a * s, e=lambda d: d.c + x)
    H(x).p + H(y).q
    H(x).loc[11:13, ['q', 'a']]
    H(x).loc[lambda d: d.p > 0]
    H(x).iloc[[3, 3, 0], -2]
    H(x).at[13, 'q'] * H(x).iat[0, 4]
    H(x).iloc[1]['p']
    H(x).dropna()
    H(x).fillna({'b': s, 'q': 0})
    df['b'].fillna(s)
    df['a'].where(df['n'] > 1, x)
    L(x).mask(lambda e: e > 0, s)
    H(x)['q'].ffill().shift(2, fill_value=s)
    H(x).sort_values('p')
    H(np.maximum(x, 0)).sort_values('p', ascending=False, ignore_index=True)
    pd.concat([L(x), L(y)]).nlargest(4)
    H(x).sample(4, random_state=1)
    H(x).query('p > @s - 1')['p'] * s
    df.merge(pd.DataFrame({'g': list('wuv'), 'effect': v}), on='g')
    pd.merge(H(x), H(y), on='n', how='outer')
    df.join(L(x)[1:])
    pd.concat({'one': H(x), 'two': df})
    H(x).melt('g', ['p', 'a'])
    H(x).reset_index().pivot(index='index', columns='g', values='p')
    H(x).set_index('g', append=True)['p'].unstack()
    df['g'].map(pd.Series(v, list('uvw')))
    df['g'].astype('category').map(dict(zip('uvw', v))).astype(float)
    df['g'].astype('category').map({'u': s, 'v': s, 'w': t})
    np.stack(df['a'].apply(lambda a: a * v))
    (L(x) * df['n']).replace(0, np.nan)
    L(x).astype(str).astype(float)
    L(x).astype('Float64').sum()
    copy.deepcopy(H(x)).rename(columns=str.upper)['P']
    [row.p * row.a for row in H(x).itertuples()]
    [row['p'] * row['n'] for _, row in H(x).iterrows()]
    [value * label for label, value in L(x).items()]
    L(x).tolist() + list(L(y).to_dict().values())
"""
REDUCTIONS = """
    [getattr(H(x)['q'], name)() for name in 'sum prod min max mean var std sem median'.split()]
    [f(H(x)['q']) for f in (np.sum, np.mean, np.std, np.var, np.max, np.cumsum)]
    H(x).mean(numeric_only=True)
    H(x)[['b', 'p', 'q']].std(axis=1, ddof=0)
    H(x)[['p', 'q']].sum(skipna=False)
    np.mean(X * v)
    H(x)['q'].quantile([0.1, 0.7])
    [getattr(H(x)['q'], name)() for name in 'cumsum cumprod cummax cummin diff'.split()]
    H(x)[['a', 'p']].cumsum(axis=1).diff(2)
    L(x).pct_change()
    H(x)['q'].interpolate()
    timed(x + holes).interpolate('time')
    L(x).corr(df['b']) + df['a'].cov(L(y))
    H(x)[['b', 'p', 'q']].corr()
    L(x).agg(['mean', 'std'])
    H(x).agg({'p': 'sum', 'a': 'max'})
"""
GROUPS = """
    [getattr(H(x).groupby('g')['q'], name)() for name in 'sum prod min max mean var std median first'.split()]
    H(x).groupby('g').mean()
    H(x).groupby('n').sum(numeric_only=True)
    H(x).groupby(['g', 'n'], as_index=False, sort=False)[['p', 'a']].sum()
    H(x).groupby('g', as_index=False).p.mean()
    L(x).groupby(df['n'] > 0).quantile(0.3)
    L(x).groupby(pd.cut(df['a'], [-2, 0, 0.1, 5]), observed=False).sum()
    H(x).groupby('g')[['p', 'q']].transform('sum')
    [H(x).groupby(df['n'].where(df['a'] > 0), dropna=drop, sort=False).p.sum() for drop in (True, False)]
    H(x).p.where(df['a'] > 0, 2.0).groupby(df['g'].where(df['n'] > 0)).transform('mean').dropna()
    H(x).groupby('g')[['p', 'a']].transform(lambda e: e - e.mean())
    df.groupby('g')['a'].transform(lambda e: e * s)
    H(x).groupby('g').agg(total=('p', 'sum'), size=('p', 'size'), rms=('q', lambda e: np.sqrt(np.mean(e ** 2))))
    H(x).groupby('g').agg({'p': ['mean', 'last'], 'a': 'sum'})
    H(x).groupby('g')['p'].agg(np.sum)
    H(x).groupby('g')[['a', 'p']].apply(lambda d: (d.a * d.p).sum() * len(d.name))
    df.groupby('g')[['a', 'n']].apply(lambda d: np.sum(d.a * s))
    H(x).groupby('g').filter(lambda d: len(d) > 1)
    [part.p.sum() * len(key) for key, part in H(x).groupby('g')]
    H(x).groupby('g')['p'].cumsum() + H(y).groupby('g')['p'].shift() + H(y).groupby('g')['p'].diff()
    H(x).groupby('g')[['a', 'p']].cumsum()
    H(x).groupby('g')['p'].rolling(2).mean()
    H(x).pivot_table('p', 'g', 'n')
    pd.pivot_table(H(x), 'p', 'g', aggfunc='sum')
    H(x)[['a', 'q']].rolling(3, min_periods=1, center=True).mean()
    L(x).rolling(2).apply(lambda e: e[0] * e[1], raw=True)
    L(x).expanding().max()
    timed(x).rolling('3D').sum()
    timed(x).resample('2D').mean()
    H(x)[['p', 'q']].ewm(span=3).mean()
    df['a'].ewm(halflife=t, adjust=False).mean()
    df.apply(lambda row: row['a'] * s if row['g'] == 'u' else 0, axis=1)
    H(x).apply(lambda row: row.p * row.n, axis=1)
    X.apply(lambda column, scale: column * scale, args=(s,))
    X.map(lambda e: e * s)
    L(x).map(math.exp) + L(y).apply(np.tanh)
    H(x).pipe(lambda d, scale: d.p * scale, s)
"""


def lines(*tables):
    return [line.strip() for table in tables for line in table.strip().splitlines()]


def differentiate(function, **values):
    arrays = {name: np.array(value) for name, value in values.items()}
    return diffmagic.gradient(lambda: function(*(a[()] if a.ndim == 0 else a for a in arrays.values())), arrays)


def warned(grads):
    return {finding.kind for finding in grads.findings if finding.severity == "warning"}


def assert_slopes(function, **values):
    """The gradient is that of the plain function, with no warning."""
    grads = differentiate(function, **values)
    assert not warned(grads), grads.findings
    assert grads.value == function(*values.values())
    for name, value in values.items():
        way = np.cos(np.arange(np.size(value)) + 0.5).reshape(np.shape(value))
        ahead, behind = (function(*(values | {name: value + h * way}).values()) for h in (1e-6, -1e-6))
        np.testing.assert_allclose(np.sum(grads[name] * way), (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-7)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, pd.DataFrame):
        pd.testing.assert_frame_equal(got, want, check_exact=True)
    elif isinstance(want, pd.Series):
        pd.testing.assert_series_equal(got, want, check_exact=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("expression", lines(THOROUGH))
def test_to_second_order(expression):
    check(f"numbers({expression})", SCOPE, single="L(" not in expression)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("expression", lines(ARITHMETIC, MOVES, REDUCTIONS, GROUPS))
def test_value_and_gradient(expression):
    names = names_in(expression)
    function, results = compile_expression(expression, names, SCOPE), []

    def loss(*args):
        results.append(function(*args))
        return project(numbers(results[-1]))

    assert_slopes(loss, **{name: INPUTS[name] for name in names})
    assert_same(results[0], results[1])


@pytest.mark.parametrize(
    "expression",
    lines("""
        L(x).skew()
        L(x).describe()['mean']
        H(x).set_index('p').index.values
        L(x).value_counts().index.values
        H(x).groupby('p', as_index=False)['a'].sum()
        H(x).groupby('g')['p'].describe()
        L(x).ewm(span=2).std()
        L(x).rolling(3, win_type='triang').mean()
        L(x).array[0]
        H(x).eval('p * a')
        df.eval('a * @s') + 0 * s
        pd.Series.mean(L(x))
        df.index * s
        df['a'] * [s, 1, 1, 1, 1, t]
        pickle.loads(pickle.dumps(L(x)))
    """),
)
def test_what_has_no_rule_is_reported(expression):
    names = names_in(expression)
    function = compile_expression(expression, names, SCOPE | {"pickle": pickle})
    values = {name: INPUTS[name] for name in names}
    grads = differentiate(lambda *args: np.sum(numbers(function(*args))) + np.sum(args[0]), **values)
    assert "escaped" in warned(grads)
    assert grads.value == np.sum(numbers(function(*values.values()))) + np.sum(values[names[0]])


def test_a_frame_from_outside_is_changed_in_place():
    table = frame()
    other_name = [table]

    def loss(x):
        table["p"] = [2 * item for item in x]
        return (other_name[0].p ** 2).sum()

    np.testing.assert_allclose(differentiate(loss, x=INPUTS["x"])["x"], 8 * INPUTS["x"])
    assert other_name[0] is table
    assert_same(table, frame().assign(p=2 * INPUTS["x"]))


def recurrence(x, s):
    table = frame().assign(level=0.0)
    for before, row in zip(table.index, table.index[1:], strict=False):
        table.loc[row, "level"] = s * table.at[before, "level"] + x[row - 10]
    return table["level"].sum()


def updates(x, s):
    table = frame()
    table["a"] *= s
    table.loc[table.n > 1, "a"] += x[0]
    table.iloc[0, 1] = s
    table.insert(0, "first", x)
    first = table.pop("first")
    table.fillna({"b": x[1]}, inplace=True)
    table.b = table.b**2
    table.columns = list("ABNG")
    table.sort_values("A", inplace=True)
    del table["G"]
    return (table.cumsum() ** 2).sum().sum() + first.sum()


def shared_updates(x, s):
    column = frame()["a"].copy()
    other_name = column
    column += x
    column[column > 2] = s
    column -= labelled(x)[::-1] ** 2
    return other_name.prod()


def appended_rows(x, s):
    log = pd.DataFrame(columns=["step", "loss"])
    for i in range(3):
        log.loc[len(log)] = [i, x[i] * s]
    return (log["loss"] ** 2).sum()


def into_arrays(x, s):
    total, buffer = np.zeros(6), frame()["a"].to_numpy(copy=True)
    total[:] = labelled(x)
    buffer[1:3] = labelled(x * s)[:2]
    np.add.at(total, frame()["n"], labelled(buffer))
    return np.sum(total**2)


def added_to_an_array(x, s):
    total = np.zeros(6)
    total += labelled(x) * frame()["b"]
    total -= s * frame()["a"]
    return total.std()


def array_written_later(x, s):
    buffer = x * s
    table = pd.DataFrame({"p": buffer})
    buffer[0] = s
    return table.p.prod() + buffer.sum()


def views_of_columns(x, s):
    table = frame()
    plain_view = table["a"].values
    table.loc[11, "a"] = s
    table["p"] = x
    traced_view = table["p"].values
    table.loc[12, "p"] = s * s
    return np.sum(plain_view * traced_view)


def changed_meanwhile(x, s):
    table = frame()

    def add_column():
        table["p"] = x
        return table["p"] * s

    table["a"] += add_column()
    return table.sum(numeric_only=True).prod()


def columns_as_attributes(x, s):
    table = frame().assign(narrow=np.float32(0.5))
    table.a = table.a * s
    table.b *= x
    return table.apply(lambda row: row.a * row.b * row.narrow, axis=1).sum()


def grouped_before(x, s):
    table = frame()
    groups = table.groupby("g")
    table["p"] = x * s
    return (groups["p"].sum() ** 2).sum()


@pytest.mark.parametrize(
    "program",
    [
        recurrence,
        updates,
        shared_updates,
        appended_rows,
        into_arrays,
        added_to_an_array,
        array_written_later,
        views_of_columns,
        changed_meanwhile,
        columns_as_attributes,
        grouped_before,
    ],
)
def test_writes(program):
    assert_slopes(program, x=INPUTS["x"], s=INPUTS["s"])


def test_logging_prints_the_same_and_draws_no_warning(capsys, tmp_path):
    def loss(x):
        log = pd.DataFrame({"x": x, "label": list("abcdef"), "big": x > 0})
        print(log, log.describe(), log.round(2).to_string(), f"{log.x.skew():.3f}", log.groupby("big").x.describe())
        print(log.x.map("{:.1f}".format), type(log), isinstance(log, pd.DataFrame), log.corr(numeric_only=True))
        log.to_csv(tmp_path / "log.csv")
        log.info()
        return np.sum(x**2)

    assert not differentiate(loss, x=INPUTS["x"]).findings
    traced = capsys.readouterr().out
    loss(INPUTS["x"])
    assert traced == capsys.readouterr().out


def test_a_parameter_that_is_a_column():
    table = frame()
    w = table["a"].values
    grads = diffmagic.gradient(lambda: (table["a"] ** 2 * table["n"]).sum() + table.b.sum(), {"w": w})
    np.testing.assert_allclose(grads["w"], 2 * w * table["n"])
    assert type(table) is pd.DataFrame


def test_a_snapshot_puts_a_frame_back_in_its_own_memory():
    table = frame()
    column, snapshot = table["a"].values, Snapshot()
    snapshot.reach(table)
    table.loc[10, "a"] = 7.0
    table["p"] = 1.0
    snapshot.restore()
    assert_same(table, frame())
    assert np.shares_memory(column, table["a"].values)


def test_a_function_runs_once_for_each_entry():
    calls = []

    def loss(x):
        return labelled(x).apply(lambda item: calls.append(item) or item**2).sum()

    differentiate(loss, x=INPUTS["x"])
    assert calls == list(INPUTS["x"])


def test_equal_values_keep_their_own_gradients():
    grads = differentiate(lambda x: held(x).groupby("g").p.mean().sort_values().iloc[0], x=np.zeros(6))
    np.testing.assert_allclose(grads["x"], np.array([1, 0, 1, 0, 0, 1]) / 3)


def test_errors_are_those_of_pandas_and_leave_nothing_behind():
    table, operators = frame(), (pd.DataFrame.__matmul__, pd.Series._inplace_method)

    def loss(x):
        table["p"] = x
        return table["missing"].sum()

    with pytest.raises(KeyError, match="missing"):
        differentiate(loss, x=INPUTS["x"])
    assert type(table) is pd.DataFrame
    assert operators == (pd.DataFrame.__matmul__, pd.Series._inplace_method)


def test_a_stopped_series_is_a_constant():
    grads = differentiate(lambda x: (diffmagic.stop_gradient(labelled(x)) * x).sum(), x=INPUTS["x"])
    np.testing.assert_allclose(grads["x"], INPUTS["x"])


def test_a_comparison_is_discrete():
    grads = differentiate(lambda x: (labelled(x) > 0).mean(), x=INPUTS["x"])
    assert [finding.kind for finding in grads.findings] == ["discrete"]


def test_a_chained_write_is_never_lost():
    table = frame()

    def loss(s):
        table["a"].iloc[0] = s
        return table["a"].sum() + s

    with warnings.catch_warnings(action="ignore"):
        grads = differentiate(loss, s=0.5)
    landed = table["a"].iloc[0] == 0.5  # only before pandas 3
    assert grads["s"] == 1 + landed or "escaped" in warned(grads)


@pytest.mark.parametrize("dtype", ["float32", "Float32"])
@pytest.mark.parametrize(
    "expression",
    lines("""
        v - a
        a * np.exp(-a * v) - v
        (v - a).abs() + (v - a).pow(2)
        v.where(v > 2, a)
        v.shift().fillna(a)
        v.clip(a)
        (v * a).round(0) + a
        v.iloc[:1] * 1e3 * a - 3450.0001 + a
        np.cos(v * a * 50)
        (v * a + 1e2).diff().dropna()
        (v * a + 1e2).rolling(2).std().dropna()
        (v * a).groupby([0, 1, 0, 1]).transform('mean') - 6
        pd.DataFrame({'narrow': v, 'wide': v.astype(float)}) / 100 + 2.2 - a
        ((v - a) ** 2).mean()
    """),
)
def test_narrow_columns_with_a_python_float(expression, dtype):
    column, results = pd.Series([1.5, 2.25, 4.0, 3.5], dtype=dtype), []
    narrow, wide = (compile_expression(expression, ["a"], {"v": v, "pd": pd}) for v in (column, column.astype(float)))

    def loss(a):
        results.append(narrow(a))
        return np.sum(numbers(results[-1]))

    with warnings.catch_warnings(action="error", category=diffmagic.GradientWarning):
        found = diffmagic.grad(loss)(2.3)
    assert_same(diffmagic.stop_gradient(results[0]), narrow(2.3))
    assert found == pytest.approx(np.sum(numbers(wide(2.3 + 1e-7)) - numbers(wide(2.3 - 1e-7))) / 2e-7, rel=1e-3)
