"""The names that dtypes, layouts and devices go by. The plugin loader fills the tables."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from plugdnn.errors import DeviceError


class NameTables:
    def __init__(self) -> None:
        self.dtypes: dict[str, Any] = {}  # each a DType or a QuantisedFamily
        self.layouts: dict[str, str] = {}  # each with its spelling in the grammar

    def device(self, name: object) -> Any:
        """The Device of this name."""
        raise NotImplementedError


_load: Callable[[], NameTables] = NameTables


def load_with(loader: Callable[[], NameTables]) -> None:
    """Name the function that fills the tables. It runs at each look-up, and not before."""
    global _load
    _load = loader


def tables() -> NameTables:
    return _load()


def device_name(device: object) -> str:
    """The usual spelling of a device's name, which may be a torch.device."""
    name = str(device).strip().lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_]*(:[0-9]{1,4})?", name):
        raise DeviceError(f'{device!r} is not a device. Write "cpu", "cuda" or "cuda:1".')
    return "cpu" if name == "cpu:0" else name
