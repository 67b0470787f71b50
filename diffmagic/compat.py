"""The private names of other libraries, each with a probe that says whether it behaves as assumed.

Ask the probe before using a name. If it fails, the feature must become a finding. Importing this imports no library
but NumPy.
"""

import functools
import gc
import io
import operator
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np


class Probe:
    """A trial of a module's private names, made once. `why` is the reason to give if it fails."""

    def __init__(self, module: str, what: str, trial: Callable[[Any], object]) -> None:
        self.module, self.trial = module, trial
        library = "Python" if module in sys.stdlib_module_names else module.partition(".")[0]
        self.why = f"diffmagic doesn't know how this version of {library} {what}"

    @functools.cached_property
    def holds(self) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(self.trial(import_module(self.module)))
        except Exception:
            return False


def _probe(module: str, what: str) -> Callable[[Callable[[Any], object]], Probe]:
    return functools.partial(Probe, module, what)


@_probe("dis", "lays out its bytecode")
def BYTECODE(dis: Any) -> bool:
    """A global that is called has a flag and room for three instructions, and a variable is read by a LOAD_FAST."""
    steps = [each for each in dis.get_instructions(lambda x, y: type(y)) if each.opname.startswith("LOAD")]
    room = steps[1].offset - steps[0].offset >= 6 and steps[0].arg & 1 and "LOAD_FAST" in steps[1].opname
    return bool(sys.version_info < (3, 15) and steps[0].opname == "LOAD_GLOBAL" and room and steps[1].argval == "y")


undispatched = operator.attrgetter("_implementation")  # NumPy's function, without `__array_function__`
DISPATCH = Probe("numpy", "dispatches its functions", lambda np: undispatched(np.sum)([1, 2]) == 3)


def revectorized(vectorized: Any, function: Callable[..., Any]) -> Any:
    """What `np.vectorize` made, with the same settings around another function."""
    other = object.__new__(type(vectorized))
    vars(other).update(vars(vectorized), pyfunc=function, _ufunc={})
    return other


@_probe("numpy", "vectorizes a function")
def VECTORIZE(np: Any) -> bool:
    first = np.vectorize(abs, otypes=[float])
    return bool(first([-1.0]) == 1 and revectorized(first, operator.neg)([2.0]) == -2 and first([2.0]) == 2)


def python_functions(ufunc: np.ufunc) -> list[Callable[..., Any]]:
    """The function inside what `np.frompyfunc` made. NumPy has no attribute for it."""
    return [held for held in gc.get_referents(ufunc) if callable(held)]


FROMPYFUNC = Probe("numpy", "makes a ufunc", lambda np: python_functions(np.frompyfunc(abs, 1, 1)) == [abs])

SPLINE_TCK, INTERP_KIND, INTERP_SPLINE = "_eval_args", "_kind", "_spline"
unfrozen = operator.attrgetter("_dist")  # a frozen multivariate distribution's own copy, which has the seed
evaluator = operator.attrgetter("_eval_func")  # of an orthogonal polynomial, or None


@_probe("scipy.interpolate", "stores a spline")
def SPLINES(interpolate: Any) -> bool:
    x, y = np.arange(5.0), np.arange(5.0) ** 4
    spline, curve = interpolate.UnivariateSpline(x, y, s=0), interpolate.interp1d(x, y, "cubic")
    kinds = [getattr(interpolate.interp1d(x, y, kind), INTERP_KIND) for kind in ("cubic", "linear", "next")]
    inner = [interpolate.splev(0.5, getattr(spline, SPLINE_TCK)), getattr(curve, INTERP_SPLINE)(0.5)[0]]
    return kinds == ["spline", "linear", "next"] and np.allclose(inner, [spline(0.5), curve(0.5)])


@_probe("scipy.stats", "freezes a distribution")
def FROZEN(stats: Any) -> bool:
    first, second = (stats.multivariate_normal([0.0], seed=1) for _ in range(2))
    return bool(unfrozen(first).rvs([0.0]) == second.rvs())


ORTHOGONAL = Probe("scipy.special", "evaluates a polynomial", lambda special: evaluator(special.legendre(2))(1.0) == 1)

stored = operator.attrgetter("_values")  # the very array that a Series or an Index reads
is_one_block = operator.attrgetter("_mgr.is_single_block")
IN_PLACE = "_inplace_method"  # of a table: `+=` and its like all call it


def blocks(table: Any) -> list[Any]:
    """The arrays in which a Series or a DataFrame keeps its entries."""
    return [block.values for block in table._mgr.blocks]


def definer(cls: type, name: str) -> type:
    """The base class, perhaps a private one, that defines a method."""
    return next(base for base in cls.__mro__ if name in vars(base))


def caching_frame(column: Any) -> Any:
    """Before pandas 3, a frame keeps the objects of its columns. This is that frame, or None."""
    return vars(column).get("_cacher", (None, lambda: None))[1]()


forget_columns = operator.methodcaller("_clear_item_cache")


def become(table: Any, other: Any) -> None:
    """Give a table the contents of another, without copying them."""
    table._update_inplace(other.copy(deep=False))
    vars(table).update({"_name": other.name} if other.ndim == 1 else {})


def over(grouped: Any, table: Any) -> Any:
    """The same groups or windows, laid over another table with the same rows."""
    other = object.__new__(type(grouped))
    vars(other).update(vars(grouped), obj=table, _cache={})
    return other


def key_columns(grouped: Any) -> Any:
    return vars(grouped).get("exclusions", ())


def evaluated(column: Any, table: Any) -> Any:
    """What an expression of `pd.col` gives for a table. Anything else stays as it is."""
    return column._eval_expression(table) if hasattr(column, "_eval_expression") else column


@_probe("pandas", "stores a table")
def TABLES(pd: Any) -> bool:
    frame, other = pd.DataFrame({"k": [0.0, 0.0], "a": [1.0, 2.0]}), pd.Series([5.0], name="b")
    column, groups, calls = frame["a"], frame.groupby("k"), []
    shared = is_one_block(frame) and np.shares_memory(stored(column), blocks(frame)[0])
    if caching_frame(column) is frame:
        forget_columns(frame)
    uncached = frame["a"] is not column
    sums = [each.sum()["a"].item() for each in (groups, over(groups, frame * [1, 2]))]
    become(column, other)
    watched = type("Watched", (pd.Series,), {IN_PLACE: lambda self, other, op: calls.append(op.__name__)})
    operator.iadd(watched([1.0]), 1)
    expression = not hasattr(pd, "col") or evaluated(pd.col("a"), frame).equals(frame["a"])
    found = sums, list(key_columns(groups)), column.name, list(column), calls
    return bool(shared and uncached and expression and found == ([3, 6], ["k"], "b", [5], ["__add__"]))


def exponential(window: Any) -> tuple[float, Any, bool]:
    """The centre of mass of what `ewm` gave, the columns that it covers, and whether it is within groups."""
    return window._com, window._selected_obj, hasattr(window, "_grouper")


@_probe("pandas", "stores an exponential window")
def EXPONENTIAL(pd: Any) -> bool:
    frame = pd.DataFrame({"k": [0], "a": [1.0]})
    com, selected, grouped = exponential(frame.ewm(span=5)["a"])
    return bool(com == 2 and selected.equals(frame["a"]) and not grouped and exponential(frame.groupby("k").ewm(1))[2])


def as_new_class(reduced: Any) -> Any:
    """cloudpickle's recipe for a class, without the mark by which it would find the original and overwrite that."""
    if type(reduced) is not tuple or not reduced[0].__name__.startswith("_make_skeleton"):
        return reduced
    return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]


@_probe("cloudpickle", "copies a class")
def CLASSES(cloudpickle: Any) -> bool:
    local = type("Local", (), {"__module__": "__main__"})
    make, arguments, *_ = as_new_class(cloudpickle.Pickler(io.BytesIO()).reducer_override(local))
    return make(*arguments) is not local and make(*arguments).__name__ == "Local"


def autograds_array() -> Any:
    """The primitive behind `autograd.numpy.array(x)`, or None if it has moved."""
    return getattr(import_module("autograd.numpy.numpy_wrapper"), "_array_from_scalar_or_array", None)


@_probe("autograd.numpy", "makes an array")
def AUTOGRAD_ARRAY(anp: Any) -> bool:
    return bool(autograds_array()((int,), {"ndmin": 1}, 2.5).tolist() == [2])


def portable_solve() -> Any:
    """SciPy's stand-in for `np.linalg.solve`, which calls NumPy's private functions."""
    return import_module("scipy._lib._array_api").array_namespace(np.zeros(1)).linalg.solve


PORTABLE = Probe("scipy", "solves a linear system", lambda _: portable_solve()([[2.0]], [4.0]) == 2)


def rotation_backends() -> tuple[Any, Any]:
    """The modules of functions on quaternions behind a `Rotation`: the compiled one, and its equal in Python."""
    return import_module("scipy.spatial.transform._rotation_cy"), import_module("scipy.spatial.transform._rotation_xp")


@_probe("scipy.spatial.transform", "computes a rotation")
def ROTATIONS(transform: Any) -> bool:
    quat = np.array([[0.6, 0.0, 0.0, 0.8]])
    names = ("align_vectors", "as_rotvec", "from_matrix", "from_rotvec", "mean", "pow", "reduce", "setitem")
    found = [each.as_matrix(quat) for each in rotation_backends() if all(hasattr(each, name) for name in names)]
    return len(found) == 2 and np.allclose(found, transform.Rotation(quat).as_matrix())


def rigid_functions() -> list[tuple[Any, Any]]:
    """The compiled functions on matrices behind a `RigidTransform`, each with its equal in Python."""
    modules = [import_module(f"scipy.spatial.transform._rigid_transform_{kind}") for kind in ("cy", "xp")]
    names = "apply as_dual_quat as_exp_coords compose_transforms from_dual_quat from_exp_coords"
    names += " from_matrix from_rotation from_translation inv mean pow"
    return [(getattr(modules[0], name), getattr(modules[1], name)) for name in names.split()]


RIGID = Probe("scipy.spatial.transform", "computes a rigid transform", lambda _: rigid_functions())


def radial_steps() -> tuple[Any, Any]:
    """The functions by which an `RBFInterpolator` finds its coefficients, and the matrix that they multiply."""
    module = sys.modules.get("scipy.interpolate._rbfinterp_np") or import_module("scipy.interpolate._rbfinterp")
    return module._build_and_solve_system, module._build_evaluation_coefficients


RADIAL = Probe("scipy.interpolate", "fits radial basis functions", lambda _: all(map(callable, radial_steps())))


stencil_kernel = operator.attrgetter("kernel_ir.func_id.func")
NUMBA_STATE_BYTES = 2516  # of a generator: an index, 624 words, a flag, a spare normal draw and another flag


def has_declared_types(jitted: Any) -> bool:
    return not jitted._can_compile


def compilations(func: Any) -> list[Any]:
    """One result for each signature that Numba has compiled a function or a ufunc for."""
    if hasattr(func, "gufunc_builder"):
        return list(func.gufunc_builder._cres.values() or func._dispatcher.overloads.values())
    return list(getattr(getattr(func, "_dispatcher", func), "overloads", {}).values())


def chosen_signature(jitted: Any, args: tuple[Any, ...]) -> Any:
    kinds = tuple(map(jitted.typeof_pyval, args))
    return jitted.typingctx.resolve_overload(jitted.py_func, jitted.nopython_signatures, kinds, {})


def frozen_values(compilation: Any) -> dict[str, Any]:
    """The globals and closure variables as it read them. One that comes from the disk cache has no record of that."""
    return _frozen_values(compilation.type_annotation) if hasattr(compilation.type_annotation, "blocks") else {}


@functools.lru_cache(256)
def _frozen_values(annotation: Any) -> dict[str, Any]:
    blocks, variables = list(annotation.blocks.values()), []
    while blocks:
        for line in blocks.pop().body:
            if type(line).__name__ == "Parfor":
                blocks += [line.init_block, *line.loop_body.values()]
            elif type(line).__name__ == "Assign" and type(line.value).__name__ in ("Global", "FreeVar"):
                variables.append(line.value)
    return {each.name: each.value for each in variables if each.loc.filename == annotation.filename}


def jit_members(instance: Any) -> Any:
    """The names of the fields of a jitclass's instance, its methods and its properties' getters; or None."""
    if (kind := getattr(getattr(instance, "_numba_type_", None), "class_type", None)) is None:
        return None
    return list(kind.struct), kind.jit_methods, {name: parts["get"] for name, parts in kind.jit_props.items()}


def numba_states() -> tuple[int, int]:
    """The addresses of this thread's generators."""
    helpers = import_module("numba._helperlib")
    return helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()


def seed_numba(seed: int) -> None:
    for offset, address in enumerate(numba_states()):
        import_module("numba._helperlib").rnd_seed(address, seed ^ offset)


@_probe("numba", "keeps its random generators")
def NUMBA_DRAWS(numba: Any) -> bool:
    fields = import_module("numba.cpython.randomimpl").rnd_state_t.elements
    return list(map(str, fields)) == ["i32", "[624 x i32]", "i32", "double", "i32"] and all(numba_states())


@_probe("numba", "keeps its functions")
def NUMBA(numba: Any) -> bool:
    def kernel(a: Any) -> Any:
        return a[0]

    jitted = numba.njit(kernel)
    lazy = [jitted, numba.vectorize(kernel), numba.guvectorize("()->()")(kernel)]
    untyped = not has_declared_types(jitted) and not any(map(compilations, lazy))
    return untyped and stencil_kernel(numba.stencil(kernel)) is kernel and hasattr(jitted.typingctx, "resolve_overload")


def cupy_states(generator: Any) -> Any:
    """The device array that holds the state of each of a `Generator`'s threads."""
    return generator.bit_generator._state


def cupy_seeded(generator: Any, seed: Any) -> Any:
    """That array, as a seed would fill it."""
    bits = generator.bit_generator
    return type(bits)(seed, size=bits._size)._state


def cupy_globals(replacement: Any = None) -> Any:
    """The dict with the global `RandomState` of each device that has drawn. Asking CuPy for one would load cuRAND."""
    module = vars(sys.modules[import_module("cupy.random").get_random_state.__module__])
    found = module["_random_states"]
    module["_random_states"] = found if replacement is None else replacement
    return found


@_probe("cupy.random", "keeps the state of a Generator")
def CUPY_GENERATOR(random: Any) -> bool:
    generator = random.default_rng(0)
    states = cupy_states(generator)
    return bool(states.data.ptr == generator.bit_generator.state() and cupy_seeded(generator, 1).shape == states.shape)


@_probe("cupy.random", "keeps its global generator")
def CUPY_GLOBALS(random: Any) -> bool:
    return type(cupy_globals()) is dict and {"_random_states", "get"} <= set(random.get_random_state.__code__.co_names)
