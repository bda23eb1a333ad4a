"""The tests in aarch64/ need that machine. Elsewhere, those in host/ run them under QEMU."""

import platform

collect_ignore = ["host" if platform.machine() == "aarch64" else "aarch64"]
