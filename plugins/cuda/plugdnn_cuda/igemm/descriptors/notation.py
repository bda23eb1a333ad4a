"""The values of a descriptor's fields, and their text. A parser's ValueError says what it wants."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

SPEC_NAMES = ("mb", "g", "ic", "oc", *(kind + axis for kind in "iokspd" for axis in "dhw"))
_MODES = ("none", "default", "max")


def _parse_sizes(text: str, names: tuple[str, ...]) -> dict[str, int]:
    pairs = re.findall(f"({'|'.join(names)})([1-9][0-9]{{0,4}})", text)
    if not pairs or "".join(map("".join, pairs)) != text or len(dict(pairs)) < len(pairs):
        listed = ", ".join(names)
        raise ValueError(f"any of {listed}, each once and with its size, as in {names[0]}2")
    return {name: int(size) for name, size in pairs}


def _print_sizes(sizes: Mapping[str, int]) -> str:
    text = "".join(f"{name}{size}" for name, size in sizes.items() if size != 1)
    return text or f"{min(sizes)}1"


class Tile(NamedTuple):
    """Sizes along input channels, output channels and pixels, as in ic64oc128ow64. Absent is 1."""

    ic: int = 1
    oc: int = 1
    ow: int = 1

    @staticmethod
    def parse(text: str) -> Tile:
        return Tile(**_parse_sizes(text, Tile._fields))

    def __str__(self) -> str:
        return _print_sizes(self._asdict())


class Taps(NamedTuple):
    """Taps along the filter's height and width, as in kh3kw3. Absent is 1."""

    kh: int = 1
    kw: int = 1

    @staticmethod
    def parse(text: str) -> Taps:
        return Taps(**_parse_sizes(text, Taps._fields))

    def __str__(self) -> str:
        return _print_sizes(self._asdict())


class Tagged(NamedTuple):
    """A layout tag and a type, as in axb:f16."""

    tag: str
    type: str

    def __str__(self) -> str:
        return f"{self.tag}:{self.type}"


class Specialisation(NamedTuple):
    """What a kernel may assume of a problem's sizes, as in kw3ic@32:default."""

    values: tuple[tuple[str, int], ...] = ()
    moduli: tuple[tuple[str, int], ...] = ()
    mode: str = "none"

    @staticmethod
    def of(
        values: Mapping[str, int], moduli: Mapping[str, int], mode: str = "none"
    ) -> Specialisation:
        """A value replaces its size's modulus."""
        moduli = {name: size for name, size in moduli.items() if name not in values and size != 1}
        return Specialisation(_in_order(values), _in_order(moduli), mode)

    @staticmethod
    def parse(text: str) -> Specialisation:
        sizes, _, mode = (f":{text}" if text in _MODES else text).partition(":")
        terms = re.findall(f"({'|'.join(SPEC_NAMES)})(@|-?)([0-9]{{1,9}})", sizes)
        values = {name: int(sign + size) for name, sign, size in terms if sign != "@"}
        moduli = {name: int(size) for name, sign, size in terms if sign == "@"}
        whole = "".join(map("".join, terms)) == sizes and len(values) + len(moduli) == len(terms)
        if not whole or (mode or "none") not in _MODES:
            raise ValueError(
                f"values and multiples of {', '.join(SPEC_NAMES)}, each once, and perhaps a colon "
                f"and one of {', '.join(_MODES)}, as in kw3ic@32:default"
            )
        for name, size in (*values.items(), *moduli.items()):
            least = {"p": -(1 << 28), "d": 0}.get(name[0], 1)
            if moduli.get(name) == 0 or not least <= size < 1 << 28:
                raise ValueError(f"sizes that a problem can have, which {size} is not for {name}")
            if name in values and values[name] % moduli.get(name, 1):
                raise ValueError(
                    f"consistent, but {name}{values[name]} breaks {name}@{moduli[name]}"
                )
        return Specialisation.of(values, moduli, mode or "none")

    def __str__(self) -> str:
        terms = [f"{name}{size}" for name, size in self.values]
        terms += [f"{name}@{size}" for name, size in self.moduli]
        return "".join(terms) + f":{self.mode}" * (self.mode != "none")

    def divides(self, name: str, unit: int) -> bool:
        """Whether this size is sure to be a multiple of `unit`."""
        return dict(self.moduli + self.values).get(name, 1) % unit == 0

    def unmet(self, sizes: Mapping[str, int]) -> Iterator[str]:
        for name, size in self.values:
            if sizes[name] != size:
                yield f"is specialised for {name}{size}; got {name}{sizes[name]}"
        for name, size in self.moduli:
            if sizes[name] % size:
                yield f"needs {name} in multiples of {size}; got {sizes[name]}"

    def specialised(self, sizes: Mapping[str, int], dims: int) -> Specialisation:
        """With its mode turned into the values of a problem that has `dims` spatial axes."""
        if self.mode == "none":
            return self
        unused = tuple("dhw"[: 3 - dims])
        fixed = {
            name: size
            for name, size in sizes.items()
            if self.mode == "max" or name.endswith(unused) or (name, size) == ("g", 1)
        }
        return Specialisation.of(fixed | dict(self.values), dict(self.moduli))


def _in_order(sizes: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple((name, sizes[name]) for name in SPEC_NAMES if name in sizes)


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(f"one of {' '.join(words)}")
        return text

    return parse


def matching(pattern: str, wanted: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not (match := re.fullmatch(pattern, text)):
            raise ValueError(wanted)
        return convert(match[1])

    return parse


def tagged(tags: tuple[str, ...], types: tuple[str, ...]) -> Callable[[str], Tagged]:
    def parse(text: str) -> Tagged:
        tag, _, kind = text.partition(":")
        if tag not in tags or kind not in types:
            raise ValueError(f"{' or '.join(tags)}, a colon, then one of {', '.join(types)}")
        return Tagged(tag, kind)

    return parse


def list_of(*words: str) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(map(one_of(*words), filter(None, text.split(","))))


def set_of(*words: str) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(sorted(set(list_of(*words)(text)), key=words.index))


number = matching(r"([0-9]{1,3})", "a number", int)
flag = matching(r"([01])", "0 or 1", lambda text: text == "1")
