"""Showing text that came from a user's file."""


def printable(text: object) -> str:
    r"""One line that a terminal or a plot only shows: a control character becomes \x1b or the like.

    Markup and formulas are left as they are, so switch those off in whatever draws the text.
    """
    if (line := str(text)).isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
