"""KernelDesc: one line of text that fully determines one kernel."""

from __future__ import annotations

import re
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any

from plugdnn import ArgumentError
from plugdnn.backend import cached_property
from plugdnn_cuda.igemm.descriptors.config import KernelConfig
from plugdnn_cuda.igemm.descriptors.validation import violations


@dataclass(frozen=True, kw_only=True)
class KernelDesc(KernelConfig):
    """A configuration that is known to be valid, and its text."""

    def __post_init__(self) -> None:
        if found := list(violations(self)):
            raise ArgumentError(f"no kernel can be built for `{self}`: {'; '.join(found)}.")

    @staticmethod
    def parse(text: str) -> KernelDesc:
        """From `key=value ...` or `--key value ...`, in any order."""
        pairs = re.sub(r"(?:^|\s)--([\w-]+)(?:\s+|=)", r" \1=", text.lower())
        known, values = {_key(each): each for each in fields(KernelDesc)}, {}
        for word in re.sub(r"-(?![0-9])", "_", pairs).split():
            key, _, value = word.partition("=")
            if key not in known:
                raise ArgumentError(f"a descriptor has no key {key!r}. Use {', '.join(known)}.")
            if known[key].name in values:
                raise ArgumentError(f"the descriptor gives {key} twice. Keep one.")
            try:
                values[known[key].name] = known[key].metadata["parse"](value)
            except ValueError as wanted:
                message = f"the descriptor's {key} must be {wanted}; got {value!r}."
                raise ArgumentError(message) from None
        if absent := [k for k, f in known.items() if f.default is MISSING and f.name not in values]:
            raise ArgumentError(
                f"the descriptor lacks {', '.join(absent)}. Add key=value for each."
            )
        return KernelDesc(**values)

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        words = []
        for each in fields(self):
            if (value := getattr(self, each.name)) != each.default:
                text = ",".join(value) if type(value) is tuple else 1 if value is True else value
                words.append(f"{_key(each)}={each.metadata.get('prefix', '')}{text!s}")
        return " ".join(words)

    @staticmethod
    def manual() -> dict[str, str]:
        """What each key means."""
        return {_key(each): each.metadata["about"] for each in fields(KernelDesc)}


def _key(each: Field[Any]) -> str:
    return str(each.metadata.get("key", each.name))
