"""Compiles each module that has a .pxd file. If that fails, the package is installed as plain Python."""

import os
import pathlib

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # the annotations are for mypy, and the C types are in the .pxd files
    "infer_types": True,
    "boundscheck": False,  # of the tape's own columns; `machine.pyx` checks each index that comes from the user
    "initializedcheck": False,
    "cdivision": True,
    "nonecheck": True,
}
MACROS = [("CYTHON_USE_TYPE_SPECS", "1")]  # the tracers' classes are given further methods from Python
MACROS += [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")]


class BuildAllOrNone(build_ext):
    def run(self):
        self.parallel = os.cpu_count()
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            self.warn(f"diffmagic's core will run uncompiled: {error}")
            for path in map(self.get_ext_filename, (each.name for each in self.extensions)):
                for folder in (self.build_lib, "."):
                    pathlib.Path(folder, path).unlink(missing_ok=True)
            self.extensions = []

    def build_extension(self, extension):
        if self.compiler.compiler_type != "msvc":
            level = [] if "-O0" in os.environ.get("CFLAGS", "").split() else ["-O2"]  # without it, builds are quick
            extension.extra_compile_args = [*level, "-g0", "-ffp-contract=off"]  # values must round as Python's do
        super().build_extension(extension)


def extension(declarations):
    source = next(path for path in map(declarations.with_suffix, (".pyx", ".py")) if path.exists())
    name = ".".join(declarations.with_suffix("").parts)
    return Extension(name, [source.as_posix()], include_dirs=[np.get_include()], define_macros=MACROS)


extensions = list(map(extension, sorted(pathlib.Path("diffmagic").rglob("*.pxd"))))
setup(
    ext_modules=cythonize(extensions, build_dir="build", compiler_directives=DIRECTIVES, quiet=True),
    cmdclass={"build_ext": BuildAllOrNone},
)
