"""No picture loses a spike, draws noise as a signal, or draws infinity as zero."""

import base64
import re

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

from diffmagic.display import describe, html, text
from diffmagic.display.blocks import extremes
from diffmagic.display.parts import Text

MAGENTA = "#d43fd4"


def pictures(result):
    table = describe.parts(result)[1]
    return {row[0].text: cell.picture for row in table.rows for cell in row if cell.picture}


def svg(picture):
    return base64.b64decode(re.search('base64,([^"]*)', html.render([Text("", picture=picture)]))[1]).decode()


def pixels(panel, colour):
    """How many pixels inside a panel have a colour, once it is drawn."""
    if panel.get_legend():
        panel.get_legend().remove()
    FigureCanvasAgg(panel.figure).draw()
    x0, y0, x1, y1 = panel.bbox.extents.round().astype(int)
    image = np.asarray(panel.figure.canvas.buffer_rgba())[::-1][y0:y1, x0:x1, :3] / 255
    return np.sum(abs(image - to_rgb(colour)).max(-1) < 0.1)


def gradient_of(nb, setup):
    return nb.grad(f"rng = np.random.default_rng(0)\n{setup}\nw = np.ones(c.shape)", "w", "np.sum(w * c)")


@pytest.mark.parametrize("shape", [(5,), (37,), (1, 33), (7, 10), (10, 1, 9), (3, 9, 11), (6, 2, 5, 2)])
@pytest.mark.parametrize("value", [-9.0, np.inf, np.nan])
def test_any_one_entry_shows_in_one_block(shape, value):
    for index in np.ndindex(shape):
        array = np.ones(shape)
        array[index] = value
        cells = extremes(array, 4)
        assert max(cells.shape) <= 4
        np.testing.assert_array_equal(cells[cells != 1], [value])


@pytest.mark.parametrize(
    ("shape", "index", "cell"),
    [((5000,), (2501,), (15,)), ((300, 200), (151, 199), (7, 15)), ((64, 48, 3), (63, 1, 0), (15, 0))],
)
def test_a_hot_spot_stands_out_from_noise(nb, shape, index, cell):
    grads = gradient_of(nb, f"c = rng.normal(size={shape})\nc[{index}] = -1000")
    levels = pictures(grads)["w"].levels()
    assert levels[cell] == -1
    assert np.sum(abs(levels) > 0.01) == 1


def test_rounding_error_is_pale_but_small_units_are_not(nb):
    setup = "a, noise, huge = 1.0, np.linspace(1, 2, 50), np.linspace(1, 2, 50) * 1e20"
    grads = nb.grad(setup, "a noise huge", "a + np.sum(np.sin(np.pi) * noise) + np.sum(huge / 1e20)")
    assert np.any(grads["noise"])
    assert {name: abs(p.levels()).max().round(6) for name, p in pictures(grads).items()} == {"noise": 0, "huge": 1}
    assert grads.plot().axes[1].get_ylim() == (-1, 1)


def test_sparklines_keep_spikes_and_infinities(nb):
    line = repr(gradient_of(nb, "c = np.zeros(999)\nc[41] = 5"))
    assert "█" + "▁" * 15 in line
    assert "!" in repr(gradient_of(nb, "c = np.ones(999)\nc[41] = np.inf")).splitlines()[3]


def test_curves_keep_spikes_and_infinities():
    values = np.ones(5000)
    values[::2] += 1e-15
    assert describe.curve(values).levels().max() < 1e-6
    values[1234] = 50
    assert text.render([Text("", picture=describe.curve(values))]).count("█") == 1
    values[4321] = np.inf
    assert f'cy="2.0" r="2" fill="{MAGENTA}"' in svg(describe.curve(values))


def test_plot_suits_each_shape(nb):
    setup = "a, z, short, long, grid = 1.0, 1j, np.ones(3), np.ones(9000), np.ones((3, 4))"
    grads = nb.grad(setup, "a z short long grid", "a + z.imag + short.sum() + long.sum() - grid.sum()")
    scalars, short, long, grid = grads.plot().axes[:4]
    assert (len(scalars.patches), len(short.patches), len(long.lines)) == (3, 3, 1)
    np.testing.assert_array_equal(grid.images[0].get_clim(), [-1, 1])


def test_plot_keeps_the_largest_and_its_advice_draws_the_rest(nb):
    body = "sum(ps) + 1000 * ps[37] + np.sum(ws) + 9 * ws[18].sum()"
    drawn = nb.grad("ps, ws = [1.0] * 41, [np.ones(3) for _ in range(20)]", "ps ws", body).plot()
    assert "ps[37] (largest)" in [label.get_text() for label in drawn.axes[0].get_yticklabels()]
    assert "gradient for ws[18]" in [panel.get_title() for panel in drawn.axes]
    assert drawn.get_suptitle().startswith("20 more parameters")
    advice = drawn.get_suptitle().partition("name them: ")[2]
    assert nb.run(f"{advice}\n{body}").plot().axes[0].get_title() == "gradient for ws[10]"


@pytest.mark.parametrize("shape", [(1,), (5,), (9001,), (3, 4), (999, 1001), (3, 200, 200)])
@pytest.mark.parametrize("value", ["np.inf", "-np.inf", "np.nan"])
def test_plot_shows_what_is_not_finite(nb, shape, value):
    grads = gradient_of(nb, f"c = rng.normal(size={shape})\nc.flat[-1] = {value}")
    assert pixels(grads.plot().axes[0], MAGENTA) >= 4


@pytest.mark.parametrize("index", [(0, 0), (500, 333), (998, 1000)])
def test_plot_shows_a_hot_spot_where_it_is(nb, index):
    (panel, _) = gradient_of(nb, f"c = rng.normal(size=(999, 1001))\nc[{index}] = 1000").plot().axes
    image = panel.images[0]
    assert 4 <= pixels(panel, image.cmap(1.0)) < 30
    _, right, bottom, _ = image.get_extent()
    cells = image.get_array()
    assert cells[int(index[0] / (bottom + 0.5) * len(cells)), int(index[1] / (right + 0.5) * cells.shape[1])] == 1000


def test_many_residuals_are_drawn_as_they_are_spread(nb):
    nb.run("a, y = 1.0, np.random.default_rng(0).normal(size=20_000)\ny[777] = 9")
    (mesh,) = nb.run("%%fit a\ny - a").plot().axes[1].collections
    counts, edges = np.nansum(mesh.get_array().filled(0), 1), mesh.get_coordinates()[:, 0, 1]
    assert counts.sum() == 20_000 and counts[-1] == 1
    assert abs(edges[counts.argmax()]) < 0.5
