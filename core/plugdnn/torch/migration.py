"""Opening what earlier releases stored. A pickle names each class by the module that it lay in."""

from __future__ import annotations

import sys
from types import ModuleType

from plugdnn.torch.capture.module import CapturedModel
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.capture.stored import Reference, StoredGraph

_MOVED_SINCE_0_1: dict[str, dict[str, type]] = {
    "plugdnn.torch.capture": {"CapturedModel": CapturedModel},
    "plugdnn.torch.signature": {"Signature": Signature},
    "plugdnn.torch.stored": {"Reference": Reference, "StoredGraph": StoredGraph},
}


def register_old_names() -> None:
    """pickle imports `plugdnn.torch` first, and then finds these modules without a file."""
    for module, classes in _MOVED_SINCE_0_1.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).update(classes)
