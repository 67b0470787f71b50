import html.parser
import textwrap

import pytest


def as_html(result):
    return result._repr_mimebundle_()["text/html"]


def test_table(nb):
    grads = nb.grad("W, b, idle = np.arange(6.0).reshape(2, 3), 2, np.ones(2)", "W b idle", "np.sum(W ** 2) * b")
    assert repr(grads).partition("\n\n")[0] == textwrap.dedent("""\
        loss = 110
        parameter  shape    value                     gradient  % per %  status
        ---------  ------  ------  ---------------------------  -------  -----------
        W          2×3      0 … 5  norm 29.7, peak 20 at [1,2]       ±2  ok
        b          scalar       2                           55        1  ok, largest
        idle       (2,)    [1, 1]                      nothing           unused""")
    assert as_html(grads).count("<img") == 1


def test_text_stays_text(nb):
    key = "<script>$x$</script>"
    grads = nb.grad(f"p = {{{key!r}: 0.5}}", "p --lines", f"round(p[{key!r}])  # <b>")
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(as_html(grads))
    assert "script" not in tags
    assert "# &lt;b&gt;" in as_html(grads)
    grads.plot().canvas.draw()


def test_large_results_stay_compact(nb):
    grads = nb.grad("ps, big = [1.0] * 1000, np.ones(10_000_000)", "big ps", "sum(ps[:-1]) + big.sum()")
    assert len(as_html(grads)) < 60_000
    assert "ps[999]" in repr(grads).partition("… and 971 more")[0]  # a row with a warning always shows


def test_the_largest_stays_and_the_advice_shows_the_rest(nb):
    grads = nb.grad("ps = [1.0] * 41", "ps", "sum(p * (1 + i / 100) for i, p in enumerate(ps)) - 1000 * ps[37]")
    *rows, remark = repr(grads).splitlines()[3:]
    assert [row.split()[0] for row in rows] == [f"ps[{i}]" for i in range(11, 41)]
    assert [row.split()[0] for row in rows if "largest" in row] == ["ps[37]"]
    assert remark.startswith("… and 11 more parameters, of norm up to 1.1.")
    nb.run(remark.partition("To see all: ")[2])
    assert repr(grads).count("ps[") == 41


def test_warnings_do_not_crowd_out_the_largest(nb):
    shown = repr(nb.grad("ps = [1.0] * 80", "ps", "ps[70] + 2 * ps[75]"))
    assert "ps[70] " in shown and "ok, largest" in shown and "50 with warnings" in shown


def test_equal_gradients_have_no_largest(nb):
    assert "largest" not in repr(nb.grad("a, b = 1.0, 2.0", "a b", "a - b"))


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        ("-1e200", "norm 1e+200, peak -1e+200 at [3,0,7]"),
        ("-np.inf", "norm inf, peak -inf at [3,0,7]"),
        ("np.nan", "has NaN at [3,0,7]"),
        ("60j", "norm 60.8, peak |z| 60 at [3,0,7]"),
    ],
)
def test_the_peak_is_located(nb, entry, shown):
    setup = f"c = np.ones((5, 2, 10), type({entry}), order='F')\nc[3, 0, 7] = {entry}\nw = np.ones_like(c)"
    assert shown in repr(nb.grad(setup, "w", "np.sum(w * c).real"))


def test_percent_per_percent_does_not_depend_on_units(nb):
    for unit in (1, 1e9):
        grads = nb.grad(f"w = np.array([3.0, -1, 2, 0, 4]) * {unit}", "w", f"np.sum(w / {unit})")
        assert "±1.25" in repr(grads)


def test_lines_show_where_the_gradient_dies(nb):
    body = (
        "x = w * 2\nh = np.zeros(2)\nfor _ in range(5):\n    h = h / 2 + x\ny = np.floor(h)\nz = y * 2\nz.sum() + h[0]"
    )
    grads = nb.grad("w = np.array([0.5, 1.0])", "w --lines", body)
    probes = {number: found[0] for number, _, found in grads._details.lines if found}
    assert probes[2].gradient.tolist() == [1.9375, 0]
    assert probes[5].norms == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]
    rows = repr(grads).splitlines()
    assert "constant" in next(row for row in rows if "np.zeros" in row)
    assert "nothing" in next(row for row in rows if "np.floor" in row)


def test_showgrad(nb):
    grads = nb.grad("from diffmagic import showgrad\na = 3.0", "a", "showgrad(a * 2) ** 2 + showgrad(a + 1, 'shifted')")
    assert [(probe.label, probe.gradient) for probe in grads._details.probes] == [("a * 2", 12), ("shifted", 1)]
    assert "shifted" in repr(grads)
    nb.run("%config DiffMagics.max_rows = 1")
    assert "… and 1 more from showgrad" in repr(grads)
