"""Builds the kernels on x86-64. Elsewhere the plugin is pure Python, with its inner product."""

import os
import runpy
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildEachInstructionSet(build_ext):
    def build_extension(self, ext: Extension) -> None:
        recipe = runpy.run_path("build_kernels.py")

        def compile_template(source: str, isa: str) -> str:
            (built,) = self.compiler.compile(
                [f"{recipe['KERNELS']}/{source}"],
                output_dir=os.path.join(self.build_temp, isa),
                include_dirs=ext.include_dirs,
                extra_postargs=recipe["template_flags"](isa) + recipe["INSTRUCTION_SETS"][isa][2],
            )
            return built

        # The least instruction set of each vector width has the operators for all of that width.
        sets = recipe["INSTRUCTION_SETS"]
        least = {sets[isa][0]: isa for isa in reversed(sets)}.values()
        sources = ["template.c"] * len(sets) + ["operators.c"] * len(least)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(compile_template, sources, [*sets, *least]))
        super().build_extension(ext)


if sysconfig.get_platform().endswith("x86_64"):
    # Free-threaded Python has no stable ABI, so its wheel serves one version.
    wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}
    setup(
        cffi_modules=["build_kernels.py:ffi"],
        cmdclass={"build_ext": BuildEachInstructionSet},
        options={"bdist_wheel": wheel},
    )
else:
    setup()
