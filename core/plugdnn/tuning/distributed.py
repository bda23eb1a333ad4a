"""What a worker needs in order to tune beside others, and to send its results home."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plugdnn.extension.device import Device
from plugdnn.tuning.store import TuningResult, exclusively
from plugdnn.tuning.stored_choices import recording

# Not TMPDIR, which may differ between workers, nor the cache, which several machines may share.
_LOCK_FOLDERS = ("/tmp", "/dev/shm")


@contextmanager
def tuning_turn(device: Device) -> Iterator[list[TuningResult]]:
    """Waits until no other worker tunes on this device, and collects the results that plans use."""
    with exclusively(_lock_file(device)), recording() as results:
        yield results


def _lock_file(device: Device) -> Path:
    """The file that stands for a device on this machine."""
    identity = re.sub(r"\W", "-", device.identity)
    for folder in _LOCK_FOLDERS:
        path = Path(folder, f"plugdnn-{os.getuid()}-{identity}.lock")
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
            return path
    return Path(__file__)  # A lock needs only reading. All devices then take turns with this one.
