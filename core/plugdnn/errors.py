"""Errors and warnings. Each message names the cause, with the values, and the cure."""


class Error(Exception):
    """The base of every error that plugdnn raises."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument or option is missing, unknown or out of range."""


class ShapeError(Error, ValueError):
    """Sizes do not fit together."""


class DTypeError(Error, TypeError):
    """A dtype, scale or zero point is not valid here."""


class LayoutError(Error, ValueError):
    """A layout is misspelt or does not fit its array, or memory overlaps."""


class DeviceError(Error, RuntimeError):
    """A device is missing or busy, or the operands are on different ones."""


class NoAlgorithmError(Error, RuntimeError):
    """Every algorithm that was allowed objects to the problem."""


class PerformanceWarning(UserWarning):
    """A slow last-resort kernel ran a large problem, because no tuned algorithm took it."""


class QuantizationWarning(UserWarning):
    """No layer of a model became int8, or its error is above the tolerance."""
