"""Executed instructions of layers and whole models, beside LiteRT (XNNPACK), under QEMU.

    python benchmarks/arm/instructions.py [--cpu NAME] [LAYER ...] [MODEL.safetensors ...]

A layer is anything that `plugdnn bench` takes, and int8_models.py writes the models. These are
counts, not times: they know nothing of caches, stalls or dual issue.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
RUN_PYTHON = HERE.parents[1] / "plugins/arm/run-python"
LAYERS = [
    "ic64oc64_ih56kh3ph1",
    "ic256oc64_ih56kh1",
    "ic32oc16_ih56kh1",
    "ic16oc96_ih56kh1",
    "g144ic144oc144_ih56kh3ph1",
    "g576ic576oc576_ih14kh3sh2ph1",
    "g64ic64oc64_ih33kh3ph12dh11",
]


class Cpu(NamedTuple):
    qemu: str
    part: int
    features: str


# Out-of-order cores: for in-order ones, XNNPACK picks kernels that execute more instructions.
CPUS = {
    "neon": Cpu("cortex-a72", 0xD08, "fp asimd"),
    "dotprod": Cpu("neoverse-n1", 0xD0C, "fp asimd asimddp"),
    "i8mm": Cpu("max,sve=off,sme=off", 0xD40, "fp asimd asimddp i8mm"),
}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_counter(folder: Path) -> Path:
    major = int(re.findall(r"\d+(?=\.)", output_of("qemu-aarch64", "--version"))[0])
    plugin, api = folder / "icount.so", 1 if major < 9 else 2
    output_of(
        "cc", "-O2", "-shared", "-fPIC", f"-DPLUGIN_API={api}", HERE / "icount.c", "-o", plugin
    )
    return plugin


def root_for(cpu: Cpu, sysroot: Path, root: Path) -> Path:
    """The sysroot with this CPU's /proc/cpuinfo. QEMU 7 shows the host's, and LiteRT crashes."""
    (root / "proc").mkdir(parents=True)
    for name in ("etc", "lib", "usr"):
        (root / name).symlink_to(sysroot / name)
    (root / "proc/cpuinfo").write_text(
        "".join(
            f"processor\t: {core}\nFeatures\t: {cpu.features}\nCPU implementer\t: 0x41\n"
            f"CPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: {cpu.part:#x}\n"
            "CPU revision\t: 0\n\n"
            for core in range(os.cpu_count() or 1)
        )
    )
    return root


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--cpu", choices=CPUS, action="append", help="default: all")
    arguments, for_guest = parser.parse_known_args()
    os.environ["PLUGDNN_ARM_REQUIREMENTS"] = str(HERE / "requirements.txt")
    sysroot = Path(output_of(RUN_PYTHON, "-c", "import sys; print(sys.base_prefix)")).parent
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        counter = build_counter(folder)
        for name in arguments.cpu or CPUS:
            print(f"\n{name} ({CPUS[name].qemu})", flush=True)
            settings = {
                "QEMU_CPU": CPUS[name].qemu,
                "QEMU_PLUGIN": str(counter),
                "ICOUNT_FILE": str(folder / "counts"),
                "PLUGDNN_ARM_ROOT": str(root_for(CPUS[name], sysroot, folder / name)),
                "PLUGDNN_CACHE_DIR": scratch,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONHASHSEED": "0",
            }
            command = [
                str(RUN_PYTHON),
                str(HERE / "count.py"),
                *arguments.layers,
                *for_guest,
            ]
            failed |= subprocess.run(command, env=os.environ | settings).returncode != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
