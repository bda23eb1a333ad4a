"""Builds the kernels for aarch64 Linux. Elsewhere the plugin is pure Python, and unavailable."""

import sysconfig

from setuptools import setup

if sysconfig.get_platform() == "linux-aarch64":
    # Free-threaded Python has no stable ABI, so its wheel serves one version.
    wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}
    setup(cffi_modules=["build_kernels.py:ffi"], options={"bdist_wheel": wheel})
else:
    setup()
