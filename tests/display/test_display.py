import html.parser
import textwrap

import numpy as np


def as_html(result):
    return result._repr_mimebundle_()["text/html"]


def test_table(nb):
    grads = nb.grad("W, b, idle = np.arange(6.0).reshape(2, 3), 2, np.ones(2)", "W b idle", "np.sum(W ** 2) * b")
    assert repr(grads).partition("\n\n")[0] == textwrap.dedent("""\
        loss = 110
        parameter  shape    value           gradient  % per %  status
        ---------  ------  ------  -----------------  -------  ------
        W          2×3      0 … 5  norm 29.7, 0 … 20           ok
        b          scalar       2                 55        1  ok
        idle       (2,)    [1, 1]            nothing           unused""")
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


def test_plot_suits_each_shape(nb):
    setup = "a, z, short, long, grid = 1.0, 1j, np.ones(3), np.ones(9000), np.ones((3, 4))"
    grads = nb.grad(setup, "a z short long grid", "a + z.imag + short.sum() + long.sum() - grid.sum()")
    scalars, short, long, grid = grads.plot().axes[:4]
    assert (len(scalars.patches), len(short.patches), len(long.lines)) == (3, 3, 1)
    np.testing.assert_array_equal(grid.images[0].get_clim(), [-1, 1])
