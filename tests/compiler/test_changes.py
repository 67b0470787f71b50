"""A compiled function beside the eager one, after something that the recording saw has changed."""

import collections
import copy
import functools
import importlib
import warnings

import numpy as np
import pytest

from diffmagic import value_and_grad

W = np.array([1.0, 2.0, 3.0])


def called(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args), {str(each.message).splitlines()[0] for each in caught}


def assert_follows(f, first=(W,), second=(W,), change=lambda: None, reset=lambda: None):
    """Returns the warnings of the eager call."""
    compiled = value_and_grad(f, compile=True)
    for _ in range(2):
        called(compiled, *first)
    change()
    reset()
    (value, gradient), said = called(compiled, *second)
    reset()
    (expected, slope), warned = called(value_and_grad(f), *second)
    np.testing.assert_allclose(value, expected)
    np.testing.assert_allclose(gradient, slope)
    assert warned <= said
    return warned


class Thing:
    mass = 1.0


class Kelvin(float):
    pass


def test_an_object_that_is_a_key():
    shares = {(thing := Thing()): 0.5}
    thing.mass = 2.0
    assert_follows(
        lambda w: sum(k.mass * x for k, x in shares.items()) * w @ w, change=lambda: setattr(thing, "mass", 9)
    )


def test_a_subclass_of_float():
    assert_follows(lambda w, t: float(t) * w @ w, (W, Kelvin(2)), (W, Kelvin(3)))


def test_the_function_of_a_partial():
    def up(w, k):
        return w * k

    def down(w, k):
        return w / k

    first, second = (functools.partial(each, k=3) for each in (up, down))
    assert_follows(lambda w, h: np.sum(h(w) + up(w, 1) + down(w, 1)), (W, first), (W, second))


def test_the_order_of_an_ordered_dict():
    layers = collections.OrderedDict(a=lambda w: w + 1, b=lambda w: w * w)

    def f(w):
        for layer in layers.values():
            w = layer(w)
        return w.sum()

    assert_follows(f, change=lambda: layers.move_to_end("a"))


def test_the_shape_of_an_array_of_objects():
    things = np.array([None] * 6, object)
    assert_follows(lambda w: len(things) * w @ w, change=lambda: things.resize((2, 3), refcheck=False))


def test_a_module_that_is_imported_inside(monkeypatch, tmp_path):
    (tmp_path / "own_settings.py").write_text("scale = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_settings")

    def f(w):
        from own_settings import scale

        return scale * w @ w

    assert_follows(f, change=lambda: setattr(module, "scale", 5.0))


def test_data_whose_memory_has_moved():
    data = np.ones((200_000, 3))
    same = data.copy()
    assert_follows(lambda w, x: np.sum((x @ w) ** 2), (W, data), (W, same), lambda: data.resize((1, 3), refcheck=False))


def test_a_generator_that_is_set_or_copied():
    rng = np.random.default_rng(0)
    saved = rng.bit_generator.state

    def common(w):
        rng.bit_generator.state = saved
        return w @ rng.normal(size=3)

    assert_follows(common)
    assert_follows(lambda w: w @ copy.deepcopy(rng).normal(size=3), change=rng.normal)


def test_integer_arithmetic_whose_slope_was_zero():
    assert_follows(lambda k: (-k) ** 2 * 1.5 + 1.0 * k, (0,), (3,))


def test_a_lookup_by_bytes():
    table = {(W > 1.5).tobytes(): 2.0, (W > 0).tobytes(): 5.0}
    assert_follows(lambda w: table[(w > 1.5).tobytes()] * w.sum(), second=(W + 1,))


@pytest.mark.parametrize("small", [lambda x: abs(x) < 1e-8, lambda x: np.isclose(x, 0)])
@pytest.mark.parametrize("x", [W, 1.0])
def test_a_special_case_that_begins_to_hold(small, x):
    def f(x):
        return np.sum(np.where(small(x), 1.0, np.expm1(x) / np.where(small(x), 1, x)) + x)

    assert assert_follows(f, (x,), (x - 1,))


@pytest.mark.parametrize(("first", "second"), [(1.5, 0.5), (0.5, 0.6)])
def test_a_jump_that_comes_into_range(first, second):
    x = np.linspace(0, 1, 500)
    assert assert_follows(lambda edge: np.mean(np.where(x > edge, 2.0, 0.0)) + edge**2, (first,), (second,))
