"""The kernels' main loops: their spills, and llvm-mca's estimate of their cycles on one core.

    python benchmarks/arm/loops.py [--mca llvm-mca-19] [--core neoverse-n1]

A main loop is the innermost one that does most of a function's products in a turn. The estimate
assumes that every load hits L1. The exit status is 1 if a main loop spills a vector.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

RUN_PYTHON = Path(__file__).resolve().parents[2] / "plugins/arm/run-python"
PRODUCTS = {"smmla": 32, "sdot": 16, "fmla": 4}
KERNELS = re.compile(r"(smlal|smull|sdot|smmla|fmla|row|multiply)_")
I8MM_CORE = "neoverse-n2"  # N1 has no SMMLA.
TURNS = 100


class Instruction(NamedTuple):
    address: int
    text: str

    @property
    def products(self) -> int:
        if widening := re.match(r"sm(?:ull|lal)2? v\d+\.(\d)", self.text):
            return int(widening[1])
        return PRODUCTS.get(self.text.split()[0], 0)

    @property
    def target(self) -> int | None:
        branch = re.match(r"(?:b|b\.\w+|[ct]bn?z) (?:.*, )?([0-9a-f]+)$", self.text)
        return int(branch[1], 16) if branch else None

    @property
    def is_spill(self) -> bool:
        return bool(re.match(r"(ld|st)\w+ [qd{].*\[sp", self.text))


def output_of(*command: str | Path, given: str | None = None) -> str:
    return subprocess.check_output(command, input=given, text=True)


def functions(library: str) -> Iterator[tuple[str, list[Instruction]]]:
    listing = output_of("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", library)
    for name, body in re.findall(r"^\w+ <([\w.]+)>:\n(.*?)\n\n", listing, re.M | re.S):
        lines = re.findall(r"^ *(\w+):\t([^</\n]+)", body, re.M)
        yield name, [Instruction(int(at, 16), " ".join(text.split())) for at, text in lines]


def main_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """Those without branches inside that do the most products. A kernel may have several."""
    loops = [
        [each for each in code if branch.target <= each.address < branch.address]
        for branch in code
        if branch.target is not None and branch.target < branch.address
    ]
    loops = [loop for loop in loops if all(i.target is None and i.text != "ret" for i in loop)]
    most = max(map(products, loops), default=0)
    return [loop for loop in loops if products(loop) == most > 0]


def products(loop: list[Instruction]) -> int:
    return sum(each.products for each in loop)


def cycles(loop: list[Instruction], mca: str, core: str) -> float:
    source = "".join(f"{each.text}\n" for each in loop)
    report = output_of(
        mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}", given=source
    )
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / TURNS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="from Debian's llvm-19")
    parser.add_argument("--core", default="neoverse-n1")
    arguments = parser.parse_args()
    library = output_of(RUN_PYTHON, "-c", "import _plugdnn_arm as m; print(m.__file__)").strip()

    print(f"{'function':<26}instructions  products  spills  cycles  products/cycle")
    spills = 0
    for name, code in sorted(functions(library)):
        for loop in main_loops(code) if KERNELS.match(name) else []:
            core = I8MM_CORE if "smmla" in name else arguments.core
            own, estimate = sum(i.is_spill for i in loop), cycles(loop, arguments.mca, core)
            spills += own
            print(
                f"{name:<26}{len(loop) + 1:12}{products(loop):10}{own:8}{estimate:8.1f}"
                f"{products(loop) / estimate:16.1f}{f'  on {core}' * (core != arguments.core)}"
            )
    return spills > 0


if __name__ == "__main__":
    sys.exit(main())
