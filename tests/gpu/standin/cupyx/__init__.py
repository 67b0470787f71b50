"""The stand-in's `cupyx`."""

import cupy


def errstate(*, divide=None, over=None, under=None, invalid=None, linalg=None):
    if (divide, over, under, invalid) != (None,) * 4:
        raise NotImplementedError
    machine = cupy._machine.machine
    return machine.set(linalg=linalg or machine.linalg)


def scatter_add(a, slices, value):
    cupy.add.at(a, slices, value)


def scatter_max(a, slices, value):
    cupy.maximum.at(a, slices, value)


def scatter_min(a, slices, value):
    cupy.minimum.at(a, slices, value)


rsqrt = cupy.ufunc("cupy_rsqrt", ["f->f", "d->d", "F->F", "D->D"], lambda x: x**-0.5)
