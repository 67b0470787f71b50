"""Earlier cells as notebooks really have them, and `--upstream` beside the other flags."""

import gc
import json
import weakref

import pytest

from diffmagic.upstream import history, survey, values
from diffmagic.upstream.statements import Reader
from tests.notebook import kinds

RATES = "CL, V = 0.04, 0.35\nt = np.linspace(0.5, 8, 9)\nseen = np.exp(-0.05 / 0.4 * t) / 0.4"
LOSS = "np.sum((np.exp(-ke * t) / V - seen) ** 2)"


def upstream(result):
    return [finding for finding in result.findings if finding.kind == "upstream"]


def test_wording(nb):
    nb.run("\n\nCL, V = 0.04, 0.35\nke = CL / V")
    result = nb.run("%%grad CL V --check\nke * V")
    assert list(map(str, result.findings)) == [
        "warning: the gradient for V is incomplete, and there is none for CL (upstream)\n"
        "  Cell In[2], line 3\n"
        "  3 | ke = CL / V\n"
        "    | ^^ was computed from CL and V before this cell, and is held constant\n"
        "  help: to follow it, add --upstream; if ke is data, add --constant ke"
    ]
    assert "incomplete, upstream" in repr(result)
    assert "checked" not in repr(result)
    assert "ran again from Cell In[2], line 3: ke = CL / V" in repr(nb.run("%params CL V\n%grad --upstream ke * V"))


@pytest.mark.parametrize(
    ("cells", "linked"),
    [
        (["%%time\nk = a * 2"], True),
        (["%time k = a * 2"], True),
        (["k = %time a * 2"], True),
        (["for i in range(2):\n    %time k = a * 2"], True),
        (["%%capture\nk = a * 2"], True),
        (["%%grad a\nk = a * 2\nk * k"], True),
        (["k = a * 2\n1 / 0\nk = 3.0"], True),
        (["k = a * 2", "k = missing"], True),
        (["k = a * 2", "a = 1 +"], True),
        (["k = a * 2", "%%fit a\n(a - 3) ** 2"], True),
        (["k = a * 2", "%timeit -n1 -r1 -q k = 3.0"], True),
        (["k = 3.0\n1 / 0\nk = a * 2"], False),
        (["k = a * 2", "a = 0.7"], False),
        (["k = a * 2", "del k", "k = 3.0"], False),
        (["k = a * 2", "%reset -f", "a, k = 1.0, 2.0"], False),
        (["k = a * 2", "exec('k = 3.0')"], False),
        (["k = a * 2", "%%time\nk = 3.0"], False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ways_to_run_a_cell(nb, cells, linked):
    for cell in ("a = 0.7", *cells):
        nb.attempt(cell)
    assert bool(upstream(nb.run("%%grad a\nk * a"))) is linked
    if linked:
        assert nb.run("%%grad a --upstream\nk * a")["a"] == pytest.approx(4 * nb["a"])


def test_cells_from_before_the_extension(nb):
    for cell in ("%unload_ext diffmagic", "a = 0.7", "k = a * 2", "m = a * 3\n%load_ext diffmagic\nn = a * 4"):
        nb.run(cell)
    assert [x._spans[0].place for x in upstream(nb.run("%%grad a\nk * m * n"))] == ["Cell In[4]", *["Cell In[5]"] * 2]


def test_a_script(nb, tmp_path):
    (tmp_path / "rates.py").write_text("k = a * 2\n")
    nb.run(f"a = 0.7\n%run -i {tmp_path / 'rates.py'}")
    (finding,) = nb.run("%%grad a\nk * a").findings
    assert (finding._spans[0].place, finding.source) == (str(tmp_path / "rates.py"), "k = a * 2")
    assert nb.run("%%grad a --upstream\nk * a")["a"] == pytest.approx(2.8)


def test_a_script_with_variables_of_its_own(nb, tmp_path):
    script = "import numpy as np\na, w = 2.0, np.ones(2)\nk = a * 2\nf = lambda: a**2\ng = lambda: w @ w\n"
    (tmp_path / "own.py").write_text(script)
    nb.run(f"%run {tmp_path / 'own.py'}")
    for loss in ("f() + a", "k + a"):
        (finding,) = nb.run(f"%%grad a --upstream\n{loss}").findings
        assert (finding.kind, finding.severity, "use %run -i" in finding.hint) == ("upstream", "warning", True)
        assert nb.run(f"%%grad a {finding.hint[finding.hint.index('--constant') :]}\n{loss}").findings == ()
    shared = nb.run("%%grad w\ng()")
    assert (list(shared["w"]), shared.findings) == ([2, 2], ())
    nb.run("a = 3.0\ny = f()")
    assert nb.run("%%grad a\ny * f() * a").findings == ()


def test_a_script_is_read_as_it_was_run(nb, tmp_path):
    (tmp_path / "edited.py").write_text("k = a * 2\n")
    nb.run(f"a = 0.7\n%run -i {tmp_path / 'edited.py'}")
    (tmp_path / "edited.py").write_text("k = 5.0\n")
    assert nb.run("%%grad a\nk * a").findings[0].source == "k = a * 2"
    assert nb.run("%%grad a --upstream\nk * a")["a"] == pytest.approx(2.8)


def test_another_notebook(nb, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    cells = [nbformat.v4.new_markdown_cell("Rates"), nbformat.v4.new_code_cell("%time k = a * 2")]
    (tmp_path / "rates.ipynb").write_text(json.dumps(nbformat.v4.new_notebook(cells=cells)))
    nb.run(f"a = 0.7\n%run {tmp_path / 'rates.ipynb'}")
    assert kinds(nb.run("%%grad a\nk * a")) == ["upstream"]
    assert nb.run("%%grad a --upstream\nk * a")["a"] == pytest.approx(2.8)


def test_an_output(nb):
    for cell in ("a = 0.7", "a * 2", "k = _"):
        nb.run(cell)
    assert kinds(nb.run("%%grad a --upstream\nk * a")) == ["upstream"]


def test_entries_of_an_array_as_parameters(nb):
    nb.run("theta = np.array([0.5, 2.0, 3.0])\nfirst, second, _ = theta\nhead, tail = theta[:1], theta[1:]")
    assert nb.run("%%grad theta[0]\ntheta[0] * second").findings == ()
    assert nb.run("%%grad theta[1:]\ntail.sum() * first * head[0]").findings == ()
    assert kinds(nb.run("%%grad theta[0]\ntheta[0] * first")) == ["upstream"]
    assert nb.run("%%grad theta[0] --upstream\ntheta[0] * first")["theta"][0] == 1


def test_parameters_whose_keys_were_formatted(nb):
    nb.run("p = {}\nfor i in range(2):\n    p[f'W{i}'] = np.ones(2)")
    nb.run("h = p['W1'] * 2")
    assert kinds(nb.run("%%grad p\nh @ p['W1'] * p['W0'].sum()")) == ["upstream"]


@pytest.mark.parametrize(
    ("setup", "step", "severity"),
    [
        ("x = np.ones(4)", "x[i + 1] = a * x[i]", "note"),
        ("x = {0: 1.0}", "x[i + 1] = a * i", "note"),
        ("", "if i > 1: x = np.ones(4) * a", "note"),
        ("x = None", "if x is None: x = np.ones(4) * a", "warning"),
        ("x = np.ones(4)\nx[0] = a", "x[i + 1] = a * x[i]", "warning"),
        ("x = np.ones(4)", "x[i + 1] = x[i + 1] + a * x[i]", "warning"),
    ],
)
def test_what_an_earlier_run_of_the_cell_left(nb, setup, step, severity):
    nb.run(f"a = 0.7\n{setup}")
    for _ in range(3):
        result = nb.run(f"%%grad a\nfor i in range(3):\n    {step}\nx[3]")
    assert [x.severity for x in result.findings] == [severity]


@pytest.mark.parametrize("fault", ["error", "length"])
def test_a_statement_that_cannot_be_read(nb, monkeypatch, fault):
    if fault == "error":
        monkeypatch.setattr(Reader, "_While", None)
    else:
        monkeypatch.setattr(values, "_MOST_WORK", 40)
    nb.run("a, k, m = 0.7, 1.0, 2.0\nwhile k > 0.5:\n    k = k * a * 1 * 1 * 1 * 1")
    (finding,) = nb.run("%%grad a\nk * a").findings
    assert (finding.severity, finding.line, "could not be read" in str(finding)) == ("note", 2, True)
    assert nb.run("%%grad a\nm * a").findings == ()
    assert nb.run("%%grad a --upstream\nk * a")["a"] == pytest.approx(3 * 0.7**2)


def test_an_unread_statement_cuts_no_link(nb, monkeypatch):
    monkeypatch.setattr(Reader, "_While", None)
    nb.run("w = np.ones(2)\nh = w * 2\nwhile w.sum() < 0:\n    pass")
    assert kinds(nb.run("%%grad w\nh @ w")) == ["upstream"]


def test_a_fault_in_the_survey_is_a_note(nb, monkeypatch):
    monkeypatch.setattr(survey, "Links", None)
    result = nb.grad("a = 0.7", "a", "a * a")
    assert (result["a"], kinds(result, "note")) == (1.4, ["unread"])
    assert "the earlier cells could not be read" in repr(result)
    assert kinds(nb.run("%%grad a --upstream\na * a")) == ["unread"]


def test_a_class_in_the_users_module(nb, tmp_path, monkeypatch):
    (tmp_path / "springs.py").write_text(
        "class Spring:\n    def __init__(self, k):\n        self.k, self.omega = k, k**0.5\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    nb.run("from springs import Spring\ns = Spring(4.0)")
    assert nb.run("%%grad s.k\ns.k + 1").findings == ()
    assert upstream(nb.run("%%grad s.k\ns.k * s.omega"))[0].line == 3
    assert nb.run("%%grad s.k --upstream\ns.k * s.omega")["s.k"] == pytest.approx(3)


def test_earlier_in_the_same_cell(nb):
    assert upstream(nb.run("a = 0.7\nk = a * 2\ng = %grad k * a\nk = 3.0\ng")) == []  # both count as parameters
    nb.run(
        "%params a\nfound = []\nfor i in range(3):\n    a = i + 1.0\n    k = a * 2\n    g = %grad --upstream k * a\n    found.append(g['a'])"
    )
    assert nb["found"] == [4, 8, 12]


@pytest.mark.parametrize(
    "model",
    [
        "@dataclass\nclass B:\n    h: float\n    def __post_init__(self):\n        self.I = self.h ** 3\nb = B(0.5)",
        "@dataclass(frozen=True)\nclass B:\n    h: float = 0.5\n    def __post_init__(self):\n        object.__setattr__(self, 'I', self.h ** 3)\nb = B()",
        "class B:\n    def __init__(self, width, h):\n        self.I, self.h = width * h ** 3, h\nb = B(1, h=0.5)",
        "class B:\n    h = 0.1\n    @cached_property\n    def I(self):\n        return self.h ** 3\nb = B()\nb.h = 0.5\nprint(b.I)",
    ],
)
def test_derived_attributes(nb, model):
    nb.run(f"from dataclasses import dataclass\nfrom functools import cached_property\n{model}")
    b = nb["b"]
    assert kinds(nb.run("%%grad b.h\nb.h / b.I")) == ["upstream"]
    followed = nb.run("%%grad b.h --upstream --check\nb.h / b.I")
    assert (followed["b.h"], followed.findings, nb["b"] is b) == (pytest.approx(-16), (), True)
    nb.run("%%fit b.h --upstream\n(b.I - 8) ** 2")
    assert [nb["b"].h, nb["b"].I] == pytest.approx([2, 8])
    nb["fit"].undo()
    assert [nb["b"].h, nb["b"].I] == [0.5, 0.125]


@pytest.mark.parametrize(
    ("setup", "line"),
    [
        (
            "class B:\n    def __init__(self):\n        self.h = 0.5\n        self.I = self.h ** 3\nb = B()\nf = lambda: b.I * b.h",
            "b.h",
        ),
        ("async def g():\n    return a * 2\na = 1.0\nk = await g()\nf = lambda: k * a", "a"),
        ("for a in (1.0, 2.0):\n    k = a * 2\nf = lambda: k * a", "a"),
        ("a = 1.0\nxs = [a * 2, a * 3]\nf = lambda: x * a", "a --over x=xs"),
    ],
)
def test_what_cannot_be_followed_keeps_its_warning(nb, setup, line):
    nb.run(setup)
    for flag in ("", "--upstream"):
        found = upstream(nb.run(f"%%grad {line} {flag}\nf()"))
        assert found
        assert all(x.severity == "warning" and "compute it in this cell" in x.hint for x in found)


def test_parameters_in_a_container(nb):
    nb.run("import json\np = json.loads('{\"a\": 1.5, \"b\": 2.0}')\nk, m = p['a'] * 2, p['b'] * 2")
    assert nb.run("%%grad p['a']\np['a'] * m").findings == ()
    assert nb.run("%%grad p['a'] --upstream\np['a'] * k")["p['a']"] == 6


def test_doubts_are_notes(nb):
    nb.run("import statistics, collections\nw = np.array([1.0, -2.0])\nkept = w > 0\nbag = collections.Counter()")
    nb.run("bag.subtract({'x': w[0]})")
    result = nb.run("%%grad w\nw @ kept * bag['x']")
    assert [(x.severity, x.message) for x in result.findings] == [("note", "the gradient for w may be incomplete")] * 2


def test_a_draw_is_a_mismatch(nb):
    nb.run("rng, a = np.random.default_rng(0), 0.7\ny = a * rng.normal(size=3)")
    y = nb["y"]
    (finding,) = nb.run("%%grad a --upstream\ny.sum() * a").findings
    assert (finding.kind, finding.message, nb["y"] is y) == (
        "mismatch",
        "running the earlier statements again gives another y",
        True,
    )


def test_the_statements_are_silent_and_survive_an_error(nb):
    nb.run("a = 0.7\ndef f():\n    print('made')\n    return a * 2\nk = f()\ntmp = k * 2\nm = tmp * 2\ntmp = 'other'")
    before = {name: nb[name] for name in ("k", "m", "tmp")}
    assert nb.run("%%grad a --upstream --quiet\nm") is None
    assert nb.printed == ""
    assert type(nb.error("%%grad a --upstream\nm + tmp")) is TypeError
    assert all(nb[name] is value for name, value in before.items())


def test_a_finding_points_into_its_own_cell(nb):
    nb.run("a = 0.0\n\nk = np.sqrt(a)")
    (finding,) = nb.run("%%grad a --upstream\nk + a").findings
    assert (finding.kind, str(finding._spans[0]), finding.source) == (
        "nonfinite",
        "Cell In[2], line 3",
        "k = np.sqrt(a)",
    )


@pytest.mark.parametrize(
    "flags",
    ["", "--check", "--lines", "--compile", "--over _i=[0]", "--estimator smooth --sigma 1e-5 --seed 0 --samples 400"],
)
def test_with_other_flags(nb, flags):
    nb.run(RATES + "\nke = CL / V")
    want = nb.run(f"%%grad CL V --function whole {flags}\n{LOSS.replace('ke', '(CL / V)')}")
    assert "upstream" in kinds(nb.run(f"%%grad CL V {flags}\n{LOSS}"))
    got = nb.run(f"%%grad CL V --upstream --function f {flags}\n{LOSS}")
    tolerance = 1e-7
    assert (dict(got), kinds(got)) == (pytest.approx(dict(want), rel=tolerance), [])
    for V in (0.3, 0.5, 0.6):
        assert dict(nb["f"].grad(V=V)) == pytest.approx(dict(nb["whole"].grad(V=V)), rel=tolerance)
    assert nb["ke"] == 0.04 / 0.35


@pytest.mark.parametrize("magic", ["grad", "fit"])
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ValueError"])
@pytest.mark.parametrize("run", [1, 2])
def test_a_stop_within_the_statements(nb, magic, error, run):
    stops = iter([False] * run + [True])
    nb.shell.user_ns["stops"] = stops.__next__
    nb.run(f"def f(x):\n    if stops():\n        raise {error}\n    return x\na, u = 0.7, np.ones(2)")
    nb.run("k = a * 2\nu *= k\nm = f(u.sum())")
    before = {name: nb[name] for name in ("k", "u", "m")}
    assert type(nb.error(f"%%{magic} a --upstream\n(m - 1) ** 2")).__name__ == error
    assert all(nb[name] is value for name, value in before.items())
    assert list(nb["u"]) == [1.4, 1.4]


@pytest.mark.parametrize("line", ["", "--over _i=[0] --method lbfgs"])
def test_a_fit_leaves_the_variables_up_to_date(nb, line):
    nb.run(RATES + "\nke = CL / V")
    fit = nb.run(f"%%fit CL V --upstream {line}\nnp.exp(-ke * t) / V - seen")
    assert ([nb["CL"], nb["V"], nb["ke"]], fit.findings) == (pytest.approx([0.05, 0.4, 0.125], rel=1e-5), ())
    assert "ran again from" in repr(fit)
    assert kinds(nb.run(f"%%grad CL V\n{LOSS} + V")) == ["upstream"]
    fit.undo()
    assert nb["ke"] == 0.04 / 0.35


def test_a_fit_warns_before_it_starts(nb):
    nb.run(RATES + "\nke = CL / V")
    assert nb.error(f"%%fit V --strict\n{LOSS}").finding.kind == "upstream"
    assert nb.error(f"%%fit CL\n{LOSS}").finding.kind == "upstream"
    assert (nb["CL"], nb["V"]) == (0.04, 0.35)


def test_an_upstream_draw_under_an_estimator(nb):
    nb.run("rng, p = np.random.default_rng(0), 0.3\nodds = p ** 2")
    assert nb.run("%%grad p --upstream --estimator exact\nrng.binomial(1, odds) * 1.0")["p"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    "flags", ["--constant k,m", "--constant k, m", "--constant k --constant m", "--constant=k , m  # data"]
)
def test_ways_to_type_constants(nb, flags):
    nb.run("a = 0.7\nk, m = a * 2, a * 3")
    assert nb.run(f"%%grad a {flags}\nk * m * a").findings == ()


@pytest.mark.parametrize(
    ("flags", "words"), [("--constant kk", "no such variable"), ("--constant a", "both"), ("--constant", "PATH")]
)
def test_bad_constants(nb, flags, words):
    nb.run("a = 0.7")
    assert words in str(nb.error(f"%%grad a {flags}\na * a"))


def test_following_some_and_holding_others(nb):
    nb.run("a = 1.0\nk = a * 2\nm = k * 3\nn = k * 5")
    assert nb.run("%%grad a --upstream --constant m\nm * n")["a"] == 60


def test_no_array_is_kept_alive(nb):
    nb.run("a = 0.7\nbig = np.ones(5) * a\nview = big[1:]")
    nb.run("exec('f = lambda kept=big: kept')")
    nb.run("%%grad a --quiet\nview.sum() * a")
    watched = weakref.ref(nb["big"])
    nb.run("del big, view, f")
    gc.collect()
    assert watched() is None


def test_a_long_session_is_read_as_it_goes(nb, monkeypatch):
    monkeypatch.setattr(history, "_BACKLOG", 5)
    monkeypatch.setattr(history, "_ALLOWANCE", 60)
    nb.run("a = 0.7\nk = a")
    for _ in range(30):
        nb.run("k = k + a")
    assert len(nb.shell.magics_manager.registry["DiffMagics"].recorder.history.unread) <= 5
    assert nb.run("%%grad a --upstream\nk")["a"] == 31
