"""Finds the plugins, once, and holds what they bring."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from plugdnn.errors import DeviceError
from plugdnn.extension.algorithm import Algorithm
from plugdnn.extension.device import Device
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Operator
from plugdnn.tensors import names
from plugdnn.version import __version__


@dataclass(frozen=True)
class PluginInfo:
    """A plugin that was found. `error` is None, or why it did not load."""

    name: str
    version: str
    error: str | None = None


class Registry(names.NameTables):
    def __init__(self) -> None:
        super().__init__()
        self.plugins: list[PluginInfo] = []
        self.operators: dict[str, Operator] = {}
        self.algorithms: dict[str, Algorithm] = {}
        self.devices: dict[str, type[Device]] = {}
        self.owners: dict[tuple[str, str], str] = {}  # (table, name) -> plugin
        self._by_operator: dict[str, list[Algorithm]] = {}

    def load(self, name: str, version: str, load: Callable[[], object]) -> None:
        """Add all that a plugin brings, or none of it and the reason."""
        try:
            offered = self._offers(name, load())
        except (Exception, SystemExit) as error:
            self.plugins.append(PluginInfo(name, version, f"{type(error).__name__}: {error}"))
            return
        for (table, key), value in offered.items():
            getattr(self, table)[key] = value
            self.owners[table, key] = name
            if table == "algorithms":
                self._by_operator.setdefault(value.operator, []).append(value)
        self.plugins.append(PluginInfo(name, version))

    def _offers(self, name: str, plugin: object) -> dict[tuple[str, str], Any]:
        import pluggy

        from plugdnn.extension import hooks

        wanted = getattr(plugin, "BACKEND_VERSION", 1)
        if wanted != hooks.BACKEND_VERSION:
            raise ImportError(
                f"it is written for version {wanted} of plugdnn.backend, and this is version "
                f"{hooks.BACKEND_VERSION}. Upgrade the older of the two."
            )
        # One manager a plugin, so that a hook that raises takes no other plugin with it.
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(plugin, name)
        manager.check_pending()
        hook = manager.hook
        entries = [
            *(
                ("layouts", k.upper(), v)
                for found in hook.plugdnn_layouts()
                for k, v in found.items()
            ),
            *(("dtypes", item.name, item) for item in _flat(hook.plugdnn_dtypes())),
            *(("operators", item.name, item) for item in _flat(hook.plugdnn_operators())),
            *(("devices", item.kind, item) for item in _flat(hook.plugdnn_devices())),
            *(("algorithms", _checked_name(item), item) for item in _flat(hook.plugdnn_algos())),
        ]
        if not manager.get_hookcallers(plugin):
            raise TypeError("it implements no hook. Mark each with @plugdnn.backend.hookimpl.")
        offered: dict[tuple[str, str], Any] = {}
        for table, key, value in entries:
            if (table, key) in offered or (table, key) in self.owners:
                owner = self.owners.get((table, key), name)
                raise ValueError(
                    f"duplicate name {key}: plugin {owner} already has it. Rename one."
                )
            offered[table, key] = value
        return offered

    def failures(self) -> str:
        """A sentence for each plugin that failed, to follow an error about a missing name."""
        return "".join(f" Plugin {p.name} failed: {p.error}" for p in self.plugins if p.error)

    def device(self, name: object) -> Device:
        kind, _, index = names.device_name(name).partition(":")
        if (known := self.devices.get(kind)) is None:
            raise DeviceError(
                f"no installed plugin serves the device {kind!r}; there is only "
                f"{', '.join(self.devices)}. `plugdnn plugins` says what else fits this machine."
                f"{self.failures()}"
            )
        return _open(known, int(index) if index else known.default_index())

    def algorithms_for(self, operator: str) -> list[Algorithm]:
        """By falling priority, then by name, so that import order never matters."""
        found = self._by_operator.get(operator, ())
        return sorted(found, key=lambda algorithm: (-algorithm.priority, algorithm.name))


@cache
@delaying_fork()
def _open(kind: type[Device], index: int) -> Device:
    return kind(index)


def _flat(results: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for result in results for item in result]


def _checked_name(algorithm: Algorithm) -> str:
    if isinstance(algorithm, type):
        raise TypeError(f"plugdnn_algos must give instances; got the class {algorithm.__name__}.")
    if algorithm.name.count(".") != 2 or ":" in algorithm.name:
        raise ValueError(f"{algorithm.name!r} is not of the form <plugin>.<operator>.<technique>.")
    if isinstance(algorithm.priority, bool) or not isinstance(algorithm.priority, int | float):
        raise TypeError(f"{algorithm.name}'s priority is {algorithm.priority!r}, not a number.")
    return algorithm.name


class _Source(NamedTuple):
    name: str
    version: str
    module: str
    load: Callable[[], object]

    @property
    def is_half_imported(self) -> bool:
        """As when a program imports the plugin first, and that import uses the core."""
        spec = getattr(sys.modules.get(self.module), "__spec__", None)
        return bool(getattr(spec, "_initializing", False))


_lock = threading.RLock()
_registry = Registry()
_waiting: list[_Source] | None = None
_is_loading = _is_complete = False


def registry() -> Registry:
    """The registry. A plugin that asks while it is being imported sees those loaded before it."""
    global _waiting, _is_loading, _is_complete
    if _is_complete:
        return _registry
    with delaying_fork(), _lock:
        if not _is_loading:
            _is_loading = True
            try:
                _waiting = _sources() if _waiting is None else _waiting
                for source in [source for source in _waiting if not source.is_half_imported]:
                    _registry.load(source.name, source.version, source.load)
                    _waiting.remove(source)
            finally:
                _is_loading = False
            _is_complete = not _waiting
    return _registry


names.load_with(registry)


def _sources() -> list[_Source]:
    from importlib.metadata import entry_points

    from plugdnn.extension.hooks import PROJECT

    builtin = "plugdnn.builtin"
    found = [_Source("builtin", __version__, builtin, lambda: import_module(builtin))]
    for entry in sorted(entry_points(group=PROJECT), key=lambda entry: entry.name):
        version = entry.dist.version if entry.dist else "unknown"
        found.append(_Source(entry.name, version, entry.value.partition(":")[0], entry.load))
    return found
