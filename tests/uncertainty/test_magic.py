"""The magic as a cell: what it refuses, what it leaves behind, and what it shows."""

import numpy as np
import pytest

SETUP = "x, y, z, v, p, log = 1.0, 2.0, 3.0, np.ones(3), {'a': 1.0, 'b': 2.0}, []\nalias = v"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name the uncertain inputs"),
        ("x", "PATH=SIGMA"),
        ("xx=1", "no variable named xx"),
        ("x=sx", "name 'sx' is not defined"),
        ("x=1+", "SyntaxError"),
        ("x=-1", "negative"),
        ("x=-1%", "negative"),
        ("x=np.nan", "must be finite"),
        ("x=None", "is a NoneType"),
        ("x=1j", "is complex"),
        ("x=v", "has shape (3,), but x has shape ()"),
        ("v=[1,2]", "has shape (2,), but v has shape (3,)"),
        ("v=1 v[5]=1", "no part of it"),
        ("p={'a':1}", "nothing for p['b']"),
        ("log=1", "holds no real or complex numbers"),
        ("x=1 x=2", "given twice"),
        ("v=1 alias=2", "given twice"),
        ("x=1 --correlation x,y=0.5", "y is not an input"),
        ("x=1 --correlation x,x=0.5", "two different inputs"),
        ("x=1 y=1 --correlation x,y=1.5", "between -1 and 1"),
        ("x=1 y=1 --correlation x,y=0.5 --correlation y,x=0.1", "given twice"),
        ("x=1 v=1 --correlation x,v=0.1", "give a 4 × 4 matrix"),
        ("x=1 y=1 --correlation x,y=[[1,0.5],[0,1]]", "symmetric"),
        ("x=1 y=1 z=1 --correlation x,y=0.9 --correlation y,z=0.9", "x, y and z can't all hold"),
        ("--from fit", "name 'fit' is not defined"),
        ("--from x", "x is a float"),
        ("x=1 --seed 0", "no effect without --samples"),
        ("x=1 -o x", "would overwrite"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(nb, line, message):
    nb.run(SETUP)
    assert message in str(nb.error(f"%%uncertainty {line}\nlog.append(1)\nx"))
    assert nb["log"] == [] and nb["x"] == 1 and "uncertainty" not in nb.shell.user_ns


@pytest.mark.parametrize(
    ("body", "message"),
    [("print(x)", "it is None"), ("{'a': x, 'b': 'text'}", "b is a str"), ("x * 1j", "complex"), ("{}", "empty")],
)
def test_an_unsuitable_result(nb, body, message):
    nb.run(SETUP)
    assert message in str(nb.error(f"%%uncertainty x=1\n{body}"))


@pytest.mark.parametrize("flags", ["", "--samples 20"])
def test_the_cell_runs_once(nb, flags):
    nb.run(SETUP + "\nrng, total, whole = np.random.default_rng(0), np.zeros(2), np.arange(2)\nsame = whole")
    nb.run(f"""
    %%uncertainty x=0.1 v=0.1 whole=0.1 {flags}
    print("ran")
    log.append(rng.random())
    total += x
    y = y + 1
    out = (x - 1) ** 2 + 0 * v.sum() * whole.sum()
    """)
    draws = np.random.default_rng(0).random(2)
    assert nb.printed.count("ran\n") == 1 and nb["log"] == [draws[0]] and nb["rng"].random() == draws[1]
    assert (nb["x"], nb["y"], nb["out"], list(nb["total"]), list(nb["v"])) == (1, 3, 0, [1, 1], [1, 1, 1])
    assert nb["alias"] is nb["v"] and nb["same"] is nb["whole"] and type(nb["x"]) is float


def test_an_interrupt_leaves_the_real_run(nb):
    nb.run(SETUP)
    nb.error("%%uncertainty v=1 --samples 9\nlog.append(1)\nif abs(v[0] - 1) > 1e-9: raise KeyboardInterrupt\nv.sum()")
    assert nb["log"] == [1] and list(nb["v"]) == [1, 1, 1]


def test_naming_and_strictness(nb):
    nb.run(SETUP)
    assert nb.run("%%uncertainty x=1 -o u --quiet\n2 * x") is None and nb["u"].stderr == 2
    assert "too small" in str(nb.error("%%uncertainty x=1 --strict\n(x - 1) ** 2"))
    assert "uncertainty" not in nb.shell.user_ns
    nb.run("uncertainty = 0.5")
    assert nb.run("%%uncertainty x=uncertainty\nx").stderr == nb["uncertainty"] == 0.5


def test_the_table(nb):
    nb.run(SETUP)
    u = nb.run("%%uncertainty x=0.3 y=0.4 --correlation x,y=-0.375\n{'sum': x + y}")
    assert [line.split() for line in repr(u).splitlines()[3:] if line[:1] not in ("", "-")] == [
        ["sum", "3.000", "±", "0.4", "13.3%"],
        ["input", "value", "sigma", "share", "of", "variance"],
        ["x", "1", "±", "0.3", "56.2%"],
        ["y", "2", "±", "0.4", "100.0%"],
        ["correlations", "-56.2%"],
    ]
    assert "share of variance" in u._repr_mimebundle_()["text/html"]


def test_many_inputs_and_outputs_are_cut_short(nb):
    nb.run("xs = [1.0 + i for i in range(50)]")
    text = repr(nb.run("%%uncertainty xs=1%\n{f'o{i}': sum(xs) * i for i in range(1, 41)}"))
    assert "10 more outputs" in text and "20 more inputs" in text and "xs[49]" in text


def test_the_plot(nb):
    nb.run(SETUP + "\nt = np.linspace(0, 1, 100_000)")
    figure = nb.run("%%uncertainty x=0.3 y=0.4\nx * t, x + y, x * v, x * np.eye(3)").plot()
    band, bars = figure.axes[:2]
    assert band.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(1.3)
    assert [bar.get_width() for bar in bars.patches] == pytest.approx([64, 36])
    nb.run("%%uncertainty x=0.3 --plot --quiet\nx")
    assert "Figure" in nb.printed
