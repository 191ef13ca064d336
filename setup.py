"""Builds the optional kernels. All else is in pyproject.toml."""

import sys
import sysconfig

from setuptools import Extension, setup

# One wheel serves every later Python, but for the free-threaded builds, which have no limited API. The kernels avoid
# `Py_RETURN_NONE`: in the headers of 3.12 and 3.13 it counts no reference, and so would crash 3.11.
is_limited = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernels = [
    Extension(
        f"canter.{package}._kernel",
        [f"src/canter/{package}/_kernel.c"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if is_limited else [],
        extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fno-trapping-math"],
        py_limited_api=is_limited,
        optional=True,  # Without a compiler, canter installs all the same and does the same in Python.
    )
    for package in ("nets", "steps")
]
setup(ext_modules=kernels, options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_limited else {})
