"""Open sizes: integers that depend on a model's input sizes, as polynomials in a normal form.

Sizes that are written differently but are equal compare equal in all the usual cases, so the passes
and the schedule can reason about a graph once, for all sizes. Arithmetic that leaves no symbol
gives a plain int.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from plugdnn import ShapeError

MAX_TERMS = 256
_TOO_INVOLVED = "a size is too involved a function of the input sizes. Fix more of those."


class InvolvedSizeError(ShapeError):
    """A formula has outgrown its limit."""


class Factor(NamedTuple):
    """A "symbol" with its name, or the "floor_div", "min", "max" or "rounded" of two sizes."""

    kind: str
    args: tuple[Any, ...]


Monomial: TypeAlias = tuple[Factor, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class OpenSize:
    """A sum of products of factors. It works with +, -, *, // and %."""

    __slots__ = ("_hash", "_text", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._text: str | None = None
        self.symbols: frozenset[str] = frozenset().union(
            *(_symbols_in(factor) for monomial in terms for factor in monomial)
        )

    def __add__(self, other: Size) -> Size:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _size(total)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _size({m: n * other for m, n in self.terms.items()})
        total: Counter[Monomial] = Counter()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                total[_monomial((*left, *right))] += a * b
        return _size(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_div(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[OpenSize], tuple[Terms]]:
        return OpenSize, (self.terms,)  # The hash of a name differs between processes.

    def __repr__(self) -> str:
        if self._text is None:
            parts = []
            for monomial in sorted(self.terms, key=_degree_then_name, reverse=True):
                count = self.terms[monomial]
                number = [str(abs(count))] * (abs(count) != 1 or not monomial)
                parts.append("+-"[count < 0] + " " + "*".join([*number, *map(_text, monomial)]))
            self._text = " ".join(parts).removeprefix("+ ")
        return self._text


Size: TypeAlias = int | OpenSize
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> OpenSize:
    return _of_factor("symbol", name)


def name_of(size: Size) -> str | None:
    """The name of a size that is just one symbol."""
    names = symbols(size)
    return next((name for name in names if size == symbol(name)), None)


def symbols(value: object) -> frozenset[str]:
    """The symbols in a size, or in nested tuples that hold sizes."""
    if isinstance(value, tuple):
        return frozenset().union(*map(symbols, value))
    return value.symbols if isinstance(value, OpenSize) else frozenset()


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def minimum(a: Size, b: Size) -> Size:
    if at_least(b, a) or at_least(a, b):
        return a if at_least(b, a) else b
    return _of_factor("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    if at_least(b, a) or at_least(a, b):
        return b if at_least(b, a) else a
    return _of_factor("max", *sorted((a, b), key=str))


def rounded(size: Size, bits: Size) -> Size:
    """To this many significant bits, with ties to even, as a float would be."""
    if not isinstance(size, int) or not isinstance(bits, int):
        return _of_factor("rounded", size, bits)
    unit = 1 << max(size.bit_length() - max(bits, 1), 0)
    return round(Fraction(size, unit)) * unit


_FUNCTIONS: dict[str, Any] = {"min": min, "max": max, "rounded": rounded}


def at_least(a: Size, b: Size) -> bool:
    """Whether a >= b is certain, given that every symbol is at least 1."""
    return _lowest(difference := a - b) >= 0 or _lowest_remainder(difference) >= 0


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms.items():
        for kind, args in monomial:
            if kind == "symbol":
                term *= values[args[0]]
                continue
            a, b = evaluate(args[0], values), evaluate(args[1], values)
            term *= b and a // b if kind == "floor_div" else _FUNCTIONS[kind](a, b)
        total += term
    return total


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b is certain to divide a."""
    if isinstance(a, int) and isinstance(b, int):
        return None if not b or a % b else a // b
    if b == 0:
        return None
    divisor = max(_terms(b), key=_degree_then_name)
    quotient: Size = 0
    while a != 0:
        leading = max(_terms(a), key=_degree_then_name)
        count, remainder = divmod(_terms(a)[leading], _terms(b)[divisor])
        if remainder or Counter(divisor) - Counter(leading):
            return None
        term = _size({_monomial((Counter(leading) - Counter(divisor)).elements()): count})
        quotient, a = quotient + term, a - term * b
    return quotient


def _floor_div(a: Size, b: Size) -> Size:
    if b == 0:
        raise ShapeError(f"the size {a} is divided by 0.")
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, OpenSize):
        return _of_factor("floor_div", a, b)
    if b < 0:
        return -a // -b
    whole = _size({m: n // b for m, n in _terms(a).items() if n % b == 0 or not m})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    if rest.terms[max(rest.terms, key=_degree_then_name)] < 0:  # as in rounding up
        return whole - (b - 1 - rest) // b
    common = math.gcd(b, *(n for monomial, n in rest.terms.items() if monomial))
    rest, b = _size({m: n // common for m, n in rest.terms.items()}), b // common
    # (x // c + n) // b is (x + n * c) // (c * b), so a network's strides make one division.
    constant = _terms(rest).get((), 0)
    match list(_terms(rest - constant).items()):
        case [((Factor("floor_div", (inner, int() as by)),), 1)] if by > 0:
            return whole + _floor_div(inner + constant * by, by * b)
    return whole + _of_factor("floor_div", rest, b)


def _lowest(size: Size) -> float:
    if isinstance(size, int):
        return size
    total: float = 0
    for monomial, count in size.terms.items():
        bounds = [_lowest_factor(factor) for factor in monomial]
        if monomial and (count < 0 or min(bounds) < 0):
            return -math.inf
        total += count * math.prod(bounds)
    return total


def _lowest_remainder(size: Size) -> float:
    """For a size whose symbols cancel but for the rounding of its divisions, as in n - n // 2 * 2.

    Each a // b lies between (a - b + 1) / b and a / b.
    """
    waiting = [(monomial, Fraction(count)) for monomial, count in _terms(size).items()]
    if not any(factor.kind == "floor_div" for monomial, _ in waiting for factor in monomial):
        return -math.inf
    total: dict[Monomial, Fraction] = defaultdict(Fraction)
    for monomial, count in waiting:
        match monomial:
            case (Factor("floor_div", (a, int() as b)),) if b > 0:
                bound = a - (b - 1) * (count > 0)
                waiting += ((each, count * n / b) for each, n in _terms(bound).items())
            case _:
                total[monomial] += count
    constant = total.pop((), 0)
    return -math.inf if any(total.values()) else math.ceil(constant)


def _lowest_factor(factor: Factor) -> float:
    if factor.kind == "symbol":
        return 1
    a, b = map(_lowest, factor.args)
    if factor.kind in ("min", "max"):
        return min(a, b) if factor.kind == "min" else max(a, b)
    if a < 0 or b < 0:
        return -math.inf
    return a // b if factor.kind == "floor_div" and isinstance(factor.args[1], int) else 0


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, OpenSize) else {(): int(size)} if size else {}


def _size(terms: Terms) -> Size:
    kept = {monomial: count for monomial, count in terms.items() if count}
    if len(kept) > MAX_TERMS or any(len(monomial) > 32 for monomial in kept):
        raise InvolvedSizeError(_TOO_INVOLVED)
    return OpenSize(kept) if any(kept) else kept.get((), 0)


def _of_factor(kind: str, *args: Any) -> OpenSize:
    if sum(len(str(arg)) for arg in args) > 1 << 12:
        raise InvolvedSizeError(_TOO_INVOLVED)
    return OpenSize({(Factor(kind, args),): 1})


def _monomial(factors: Iterable[Factor]) -> Monomial:
    return tuple(sorted(factors, key=_text, reverse=True))


def _degree_then_name(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [_text(factor) for factor in monomial]


def _symbols_in(factor: Factor) -> frozenset[str]:
    return frozenset(factor.args) if factor.kind == "symbol" else symbols(factor.args)


def _text(factor: Factor) -> str:
    kind, args = factor
    if kind == "symbol":
        return str(args[0])
    if kind != "floor_div":
        return f"{kind}({args[0]}, {args[1]})"
    a, b = (f"({arg})" if {" ", "*"} & set(str(arg)) else arg for arg in args)
    return f"({a} // {b})"
