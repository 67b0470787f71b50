"""Earlier cells that name, view or compute from quantities and labelled arrays."""

import pytest

from tests.notebook import kinds

pytest.importorskip("pint")
pytest.importorskip("xarray")


@pytest.mark.parametrize(
    ("start", "earlier", "loss", "held", "slope"),
    [
        ("2.0 * U.m", "b = {'s': s}", "b['s'].magnitude ** 2", False, 4),
        ("np.array([2.0, 3]) * U.m", "b = s[:1]", "b.magnitude[0] ** 2", False, 4),
        ("xr.DataArray([2.0, 3], {'x': ['a', 'b']})", "b = s[:1]", "b[0] ** 2", False, 4),
        ("np.array([2.0])", "b = xr.DataArray(s, {'x': 3 * s})", "b[0] * b.x[0]", True, 12),
        ("2.0 * U.m", "b = s.magnitude", "b * s.magnitude", True, 4),
        ("2.0", "b = U.Quantity(s, 'm')", "b.magnitude * s", True, 4),
        ("2.0", "b = xr.DataArray([1.0, 2]) * s", "(b * s).sum()", True, 12),
    ],
)
def test_only_what_is_computed_is_held(nb, start, earlier, loss, held, slope):
    nb.run(f"import pint, xarray as xr\nU = pint.get_application_registry().get()\ns = {start}")
    nb.run(earlier)
    found = nb.run(f"%%grad s\n{loss}")
    assert kinds(found) == ["upstream"] * held
    if "3 * s" not in earlier:  # an index takes no gradient
        nb.shell.user_ns["g"] = (nb.run(f"%%grad s --upstream\n{loss}") if held else found)["s"]
        assert nb.run("float(np.sum(getattr(g, 'magnitude', g)))") == pytest.approx(slope)
