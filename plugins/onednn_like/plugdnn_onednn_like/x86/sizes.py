"""Dividing and rounding sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return a + -a % b


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of about `most` or less, that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), multiple)


def odd_lines(size: int) -> int:
    """An odd number of cache lines, so that rows of this size spread over the cache's sets."""
    return round_up(size, 64) | 64
