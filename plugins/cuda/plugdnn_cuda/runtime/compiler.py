"""From a kernel template and its settings to machine code, through NVRTC and a cache on disk."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from plugdnn import DeviceError
from plugdnn.backend import BINARY, COARSE, ELTWISE, cache_directory, replacing

_PACKAGE = Path(__file__).parent.parent
FORMAT_VERSION = 1  # A cached file is a SHA-256 of the cubin, then the cubin.
_OPTIONS = ("-std=c++17", "-default-device", "-minimal", "-diag-suppress=177,550")
_DIGEST_BYTES = 32
_INCLUDE = re.compile(r'#include "(.+)".*\n')
ACTIVATIONS = ("relu", *ELTWISE, *COARSE)  # ReLU is a clip that gets code of its own.
_ALWAYS_GENERATED = {
    "post_ops.cuh": f"enum PostOp {{ op_{', op_'.join((*ACTIVATIONS, *BINARY))} }};\n"
    f"constexpr bool is_binary(int op) {{ return op >= {len(ACTIVATIONS)}; }}\n"
}


class Source(NamedTuple):
    """A template, the kernel in it, and the generated headers that it includes.

    The template and the files that it includes are named by their paths in this package.
    """

    template: str
    entry: str
    generated: tuple[tuple[str, str], ...]

    @staticmethod
    def of(template: str, entry: str, values: Mapping[str, object], **others: str) -> Source:
        """With `values` as the constants of settings.cuh. A str is an enumerator's name."""
        lines = (_declaration(name, value) for name, value in values.items())
        headers = {"settings": "#pragma once\n" + "".join(lines), **others}
        return Source(
            template, entry, tuple((f"{name}.cuh", text) for name, text in headers.items())
        )

    def text(self, without: Iterable[str] = ()) -> str:
        """The whole program, with its headers written out in place, but for those `without`."""
        generated, seen = _ALWAYS_GENERATED | dict(self.generated), set(without)

        def expanded(name: str) -> str:
            if name in seen:
                return ""
            seen.add(name)
            text = generated[name] if name in generated else read_source(name)
            return _INCLUDE.sub(lambda line: expanded(line[1]), text.replace("#pragma once\n", ""))

        return expanded(self.template)


def _declaration(name: str, value: object) -> str:
    if isinstance(value, tuple | list):
        items = (int(item) if isinstance(item, bool) else item for item in value)
        return f"using {name} = List<{', '.join(map(str, items))}>;\n"
    return f"constexpr auto {name} = {str(value).lower()};\n"


@cache
def read_source(name: str) -> str:
    try:
        return (_PACKAGE / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise DeviceError(
            f'there is no kernel source "{name}". Give its path from {_PACKAGE}, or generate it.'
        ) from None


def included_files(name: str) -> list[str]:
    """This file and all that it includes but the generated headers, which lie in no folder."""
    included = re.findall(r'^#include "(.+/.+)"', read_source(name), re.MULTILINE)
    return list(
        dict.fromkeys([name, *(each for path in included for each in included_files(path))])
    )


def _nvrtc() -> Any:
    return import_module("cuda.bindings.nvrtc")


@cache
def _known_architectures() -> list[int]:
    return list(_nvrtc().nvrtcGetSupportedArchs()[1])


def _target(architecture: str) -> str:
    """For a GPU that is newer than NVRTC, the newest PTX, which the driver then compiles."""
    number, known = int(architecture.partition("_")[2].rstrip("a")), _known_architectures()
    older = [each for each in known if each < number]
    return f"compute_{max(older)}" if older and number not in known else architecture


class Compiled(NamedTuple):
    cubin: bytes  # what the driver loads: PTX, if NVRTC does not know the GPU
    ptx: str
    log: str


def compile_source(source: Source, architecture: str, *options: str) -> Compiled:
    """Needs no GPU."""
    nvrtc = _nvrtc()
    text, name = source.text().encode(), source.template.encode()
    status, program = nvrtc.nvrtcCreateProgram(text, name, 0, [], [])
    if status:
        raise DeviceError(f"NVRTC could not take {source.template}: {status.name}.")

    def fetch(what: str) -> bytes:
        result = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, result)
        return bytes(result)

    try:
        flags = [flag.encode() for flag in (f"-arch={_target(architecture)}", *_OPTIONS, *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").decode().rstrip("\0")
        if status:
            raise DeviceError(
                f"NVRTC could not compile {source.template} for {architecture}:\n{log}"
            )
        ptx = fetch("PTX")
        return Compiled(fetch("CUBIN") or ptx, ptx.decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_path(source: Source, architecture: str) -> Path:
    key = repr((source.text(), architecture, _OPTIONS, _nvrtc().nvrtcVersion()[1:]))
    name = hashlib.sha256(key.encode()).hexdigest()[:40]
    return cache_directory() / f"cuda-v{FORMAT_VERSION}" / f"{source.entry}-{name}"


def compile_cached(source: Source, architecture: str) -> bytes:
    path = cache_path(source, architecture)
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin = compile_source(source, architecture).cubin
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_all(sources: Iterable[Source], architecture: str) -> None:
    """Fill the cache, side by side: NVRTC runs without the GIL."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: compile_cached(source, architecture), set(sources)))
