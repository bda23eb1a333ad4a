"""Builds the kernels for aarch64 Linux. Elsewhere the plugin is pure Python, and unavailable."""

import sysconfig

from setuptools import setup

if sysconfig.get_platform() == "linux-aarch64":
    setup(
        cffi_modules=["build_kernels.py:ffi"],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
else:
    setup()
