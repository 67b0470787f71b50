"""xarray's arrays, quantities and masked arrays, as parameters and as results."""

import dataclasses
import pickle

import numpy as np
import pytest

import diffmagic
from diffmagic import DiffmagicError
from tests.notebook import kinds

xr = pytest.importorskip("xarray")
pint = pytest.importorskip("pint")
units = pytest.importorskip("astropy.units")
REGISTRY = pint.get_application_registry().get()

SETUP = """
    import astropy.units, pint, xarray as xr
    from astropy.coordinates import Angle, Longitude
    U, A = pint.get_application_registry().get(), astropy.units
    da = xr.DataArray([1.0, 2.0, 3.0], {"site": list("abc")}, name="k", attrs={"units": "m"})
"""
WITH_UNITS = pytest.mark.parametrize(("name", "u"), [("U", REGISTRY), ("A", units)], ids=["pint", "astropy"])


def same(got, want):
    """The same type, labels, mask and unit, and nearly the same numbers."""
    assert type(got) is type(want)
    if isinstance(want, xr.DataArray | xr.Variable):
        assert got.dims == want.dims
        assert not hasattr(want, "coords") or got.coords.equals(want.coords)
        same(got.data, want.data)
    elif isinstance(want, pint.Quantity):
        assert got.units == want.units
        np.testing.assert_allclose(got.magnitude, want.magnitude, 1e-6)
    elif isinstance(want, units.Quantity):
        assert got.unit == want.unit
        np.testing.assert_allclose(got.value, want.value, 1e-6)
    else:
        assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(want))
        np.testing.assert_allclose(np.ma.filled(got, 0), np.ma.filled(want, 0), 1e-6)


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("da", ""),
        ("da.variable", "--compile"),
        ("da.astype(int)", "--check"),
        ("da.sum()", "--over i=range(1)"),
        ("da.copy(data=da.data * U.m)", ""),
        ("np.ma.masked_invalid([1.0, np.nan, 3.0])", "--check"),
        ("3 * U.m", "--check"),
        ("np.array([1.0, 2.0]) * U.m", "--over i=range(1)"),
        ("3 * A.m", ""),
        ("[1, 2] * A.m", "--compile"),
    ],
)
def test_a_gradient_is_like_its_parameter(nb, start, flags):
    nb.run(f"{SETUP}    x = {start}")
    x, before = nb["x"], repr(nb["x"])
    grads = nb.grad("", f"x --function f {flags}", "np.sum(x**3)")
    assert (kinds(grads), nb["x"] is x, repr(pickle.loads(pickle.dumps(x))) == before) == ([], True, True)
    for found in (grads["x"], grads[x], nb["f"].grad()["x"]):
        same(found, 3.0 * x**2)
    same(nb["f"].grad(x=x * 2)["x"], 12.0 * x**2)
    same(nb["f"].unflatten(2 * nb["f"].x0)["x"], 2.0 * x)
    if not flags:
        same(diffmagic.grad(lambda x: np.sum(x**3))(x), 3.0 * x**2)
        same(diffmagic.jvp(diffmagic.grad(lambda x: np.sum(x**3)), x, x)[1], 6.0 * x**2)


@WITH_UNITS
def test_units(nb, name, u):
    setup = f"{SETUP}    v, mass, k = 3.0 * {name}.km / {name}.s, 2 * {name}.kg, 0.5"
    grads = nb.grad(setup, "v mass k --function f", f"(k * mass * v**2).to({name}.J)")
    same(grads["v"], 6e6 * u.J * u.s / u.km)
    same(grads["mass"], 4.5e6 * u.J / u.kg)
    assert (grads["k"], grads.value) == (18e6, 9e6)
    for shown in grads._repr_mimebundle_().values():
        assert all(words in shown.replace(" / ", "/") for words in ("9e+06 J", "km/s", "J/kg"))
    assert "kg" in repr(nb.run("%params mass"))
    assert nb["f"](v=1000 * u.m / u.s) == pytest.approx(1e6)
    with pytest.raises(DiffmagicError, match="can't be converted"):
        nb["f"](v=1 * u.kg)
    same(nb.grad("", "v", f"np.log(v / ({name}.km / {name}.s))")["v"], 1 / 3 * u.s / u.km)
    rows = nb.grad("", "v --jacobian", "{'p': mass * v, 'w': v * np.ones(2)}")["v"]
    same(rows["p"], 2.0 * u.kg)
    same(rows["w"], np.ones(2) * u.m / u.m)
    same(nb.grad("%params --clear", "", "v * v")["v"], 6.0 * u.km / u.s)


def test_offsets_and_angles(nb):
    grads = nb.grad(f"{SETUP}    T = U.Quantity(27.0, 'degC')", "T --check", "T.to('K') ** 2")
    same(grads["T"], REGISTRY.Quantity(600.3, "K**2 / delta_degC"))
    same(nb.grad("", "T", "T.to('degF')")["T"], REGISTRY.Quantity(1.8, "delta_degF / delta_degC"))
    grads = nb.grad("a = Longitude(60, 'deg')", "a --check", "np.cos(a)")
    same(grads["a"], -np.sin(np.pi / 3) * np.pi / 180 / units.deg)
    assert kinds(grads) == []


def test_a_dataset_and_containers(nb):
    setup = """    ds = xr.Dataset({'a': da, 'b': 2.0, 'n': 3})
    class Model: pass
    model = Model()
    model.v, model.parts = 2 * U.s, {'q': [1, 2] * A.m, 'm': np.ma.array([1.0, 2.0], mask=[0, 1])}
    """
    loss = "float((ds.a * ds.b * ds.n).sum()) + model.v.m * model.parts['q'].value.sum() * model.parts['m'].sum()"
    grads = nb.grad(SETUP + setup, "ds model model.parts['m'] --check", loss)
    assert kinds(grads) == []
    xr.testing.assert_allclose(grads["ds"], xr.Dataset({"a": nb["da"] * 0 + 6, "b": 18.0}))
    same(grads["ds.a"], grads["ds['a']"])
    same(grads["model"].v, 3.0 / REGISTRY.s)
    same(grads["model"].parts["q"], [2, 2] / units.m)
    same(grads["model"].parts["m"], np.ma.array([6.0, 0], mask=[0, 1]))
    assert list(nb.grad("", "ds.b", loss)) == ["ds['b']"]


@pytest.mark.parametrize("data", ["np.ma.array([1.0, 9, 3], mask=[0, 1, 0])", "xr.DataArray([1.0, 2, 3])"])
def test_data_in_a_declared_container_stay_data(nb, data):
    nb.run(SETUP)
    nb.run(f"model = dict(k=0.5, data={data})")
    nb.run("%%fit model\nmodel['k'] - model['data']")
    assert (nb["model"]["k"], nb["model"]["data"][0]) == (pytest.approx(2), 1)


@WITH_UNITS
def test_functions(name, u):
    @dataclasses.dataclass
    class Box:
        side: object
        weights: object

    def volume(box):
        return box.side**3 * box.weights.sum().data

    box = Box(2.0 * u.m, xr.DataArray([1.0, 2.0], dims="x"))
    for compiled in (False, True):
        value, gradient = diffmagic.value_and_grad(volume, compile=compiled)(box)
        same(value, 24.0 * u.m**3)
        same(gradient.side, 36.0 * u.m**2)
        same(gradient.weights, xr.DataArray([8.0, 8.0], dims="x"))
    x = np.array([1.0, 2.0]) * u.m
    same(diffmagic.hessian(lambda x: np.sum(x**3))(x), np.diag([6.0, 12.0]) * u.m)
    same(diffmagic.grad(diffmagic.grad(lambda x: x**3))(2.0 * u.m), 12.0 * u.m)
    same(diffmagic.jacobian(lambda x: {"y": x**2})(x)["y"], np.diag([2.0, 4.0]) * u.m)
    same(diffmagic.jvp(lambda x: x**2, x, np.array([100.0, 0]) * u.cm)[1], np.array([2.0, 0]) * u.m**2)
    same(diffmagic.vjp(lambda x: x**2, x)[1](np.ones(2)), 2 * x)
    same(diffmagic.gradient(lambda: np.sum(x**2), {"x": x})["x"], 2 * x)


@WITH_UNITS
def test_a_fit_with_units(nb, name, u):
    nb.run(f"""{SETUP}    u = {name}
    t, y = np.arange(1.0, 5) * u.s, np.array([2.1, 3.9, 6.2, 7.8]) * u.m
    v = 1 * u.m / u.s
    """)
    fit = nb.run("%%fit v --noise 10*u.cm\nv * t - y")
    best, error = 59.7 / 30 * u.m / u.s, 0.1 / 30**0.5 * u.m / u.s
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        same(each.params["v"], best)
        same(each.stderr["v"], error)
        assert "m/s" in repr(each).replace(" / ", "/")
    same(nb["v"], best)
    nb.shell.user_ns["fit"] = fit
    found = nb.run("%%uncertainty --from fit\nv * t[1]")
    same(found.stderr, error * 2 * u.s)
    fit.undo()
    same(nb["v"], 1 * u.m / u.s)
    nb.run("%%fit v --bounds v=0:150*u.cm/u.s\nv * t - y")
    same(nb["v"], 1.5 * u.m / u.s)
    if u is REGISTRY:  # the rest runs the cell hundreds of times
        return
    same(nb.run("%%fit v --noise 10*u.cm\nv * t - y").interval("v", 0.6826894921)[1], best + error)
    nb.run('%%fit v --subject-to "v <= 120 * u.cm / u.s"\nv * t - y')
    same(nb["v"], 1.2 * u.m / u.s)


def test_a_fit_with_labels(nb):
    nb.run(f"""{SETUP}    y = xr.DataArray([[1.0, 3], [4, 6], [6, 8]], {{"site": list("abc")}}, ("site", "run"))
    noise = xr.DataArray([3.0, 2, 1], {{"site": list("cba")}})
    m = np.ma.masked_invalid([1.0, np.nan, 3.0])
    """)
    fit = nb.run("%%fit da --noise noise\nda - y")
    same(nb["da"], nb["y"].mean("run"))
    same(pickle.loads(pickle.dumps(fit)).stderr["da"], nb["noise"][::-1] / 2**0.5)
    assert "da.loc['b']" in repr(fit)
    fit.undo()
    assert nb["da"].values.tolist() == [1, 2, 3]
    fit = nb.run("%%fit m\nnp.sum((m - 2) ** 2)")
    same(nb["m"], np.ma.masked_invalid([2.0, np.nan, 2.0]))
    assert kinds(fit) == []


@WITH_UNITS
def test_uncertainty(nb, name, u):
    nb.run(f"{SETUP}    u = {name}; r = 2.0 * u.m")
    found = nb.run("%%uncertainty r=1*u.cm da=da[::-1]/10 --samples 8\n{'area': r**2, 'twice': 2 * da}")
    same(found.value["area"], 4.0 * u.m**2)
    same(found.stderr["area"], 0.04 * u.m**2)
    same(found.stderr["twice"], nb["da"] / 5)
    assert (found.shares["r"]["area"], "unit" in repr(found)) == (1, True)
    assert "can't be converted" in str(nb.error("%%uncertainty r=1*u.s\nr"))


@pytest.mark.parametrize("start", ["2.0 * U.m", "2.0 * A.m", "da"])
def test_what_an_earlier_cell_computed(nb, start):
    nb.run(f"{SETUP}    x = {start}")
    nb.run("square = x**2")
    assert kinds(nb.grad("", "x", "np.sum(square * x)")) == ["upstream"]
    same(nb.grad("", "x --upstream", "np.sum(square * x)")["x"], 3 * nb["x"] ** 2)


@pytest.mark.parametrize(
    ("setup", "line", "body", "words"),
    [
        ("", "da[0]", "da.sum()", "made anew"),
        ("ds = xr.Dataset(coords={'x': [1.0]})", "ds.x", "ds.x.sum()", "it is an index"),
        ("from astropy.constants import G", "G", "G", "all of astropy shares"),
        ("s = da.astype(str)", "s", "1.0", "not numbers"),
        ("m = np.ma.array([1.0], mask=True)", "m", "m.sum()", "it is masked"),
        ("", "da", "da.to_dataset().sum()", "it is a Dataset"),
        ("", "da", "da *= 2\nda.sum()", "work = da.copy()"),
        ("q = [1, 2] * A.m", "q", "q *= 2\nq.sum()", "would change"),
        ("", "da --over x=[da]", "x.sum()", "reads the parameter"),
    ],
)
def test_refusals(nb, setup, line, body, words):
    nb.run(f"{SETUP}    {setup}")
    assert words in str(nb.error(f"%%grad {line}\n{body}"))
