"""Traits are declared: a name that only resembles a declared one decides nothing."""

import gc
import weakref

import numpy as np
import pytest
from scipy import io, signal, sparse, stats

from diffmagic.dispatch.registry import wraps_callback
from diffmagic.dispatch.traits import is_pure, traits

KDE = stats.gaussian_kde([1.0, 2.0, 4.0])


@pytest.mark.parametrize(
    ("funcs", "expected"),
    [
        ([np.zeros, np.add, np.setdiff1d, signal.resample, stats.random_table.pmf], {"repeatable", "pure"}),
        ([np.ones(2).setflags, np.seterr, np.poly1d, KDE.set_bandwidth], {"repeatable"}),
        ([np.save, np.ma.sum, stats.bootstrap], {"repeatable", "pure", "once"}),
        ([np.load, np.random.rand, np.random.default_rng(0).normal, io.loadmat, sparse.rand, len], set()),
        ([KDE.resample], {"repeatable", "pure", "once", "draws"}),
        ([stats.poisson.rvs, stats.multinomial(3, [0.5, 0.5]).rvs], {"draws"}),
    ],
)
def test_declared_traits(funcs, expected):
    for func in funcs * 2:
        assert {name for name, has in traits(func)._asdict().items() if has} == expected, func


def test_only_a_whole_keyword_counts():
    assert is_pure(np.sum, {"output_shape": 1}) and not is_pure(np.sum, {"out": None})


def test_a_method_does_not_keep_its_object_alive():
    array = np.ones(2)
    traits(array.sum)
    reference = weakref.ref(array)
    del array
    gc.collect()
    assert reference() is None


def test_a_wrapper_of_a_callback_is_known_by_its_type():
    assert wraps_callback(np.frompyfunc(divmod, 2, 2)) and wraps_callback(np.vectorize(abs))
    assert not wraps_callback(np.add) and not wraps_callback(type("Fusion", (), {})())
