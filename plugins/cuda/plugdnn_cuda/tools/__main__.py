"""Measure on a GPU, then fit and cover on any machine. Repeat all three to refine."""

import argparse
import gzip
import json
from pathlib import Path
from typing import IO, Any

from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.tools.cover import cover, tiling_of
from plugdnn_cuda.tools.fit import fit
from plugdnn_cuda.tools.measure import measure
from plugdnn_cuda.tools.shapes import FIELDS


def _open(path: Path, mode: str) -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    file: IO[str] = opener(path, f"{mode}t", encoding="utf-8")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m plugdnn_cuda.tools", description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    timing = steps.add_parser("measure", help="add times of descriptors on random shapes to a file")
    timing.add_argument("file", type=Path, help="JSON lines, compressed if it ends in .gz")
    timing.add_argument("--field", choices=FIELDS, default=FIELDS[0], help="of the shapes")
    timing.add_argument("--shipped", action="store_true", help="time only the catalogue's entries")
    timing.add_argument("--seconds", type=float, default=120)
    timing.add_argument("--seed", type=int, default=0, help="give each round another")
    timing.add_argument("--processes", type=int, help="each takes 2 GB of the GPU's memory")
    fitting = steps.add_parser("fit", help="write igemm/cost_model.json from such files")
    fitting.add_argument("--afresh", action="store_true", help="forget what the model knows")
    covering = steps.add_parser("cover", help="write igemm/catalogue.txt from the model")
    covering.add_argument("--shapes", type=int, default=1600)
    for step in (fitting, covering):
        step.add_argument("files", type=Path, nargs="+")
    given = parser.parse_args()

    if given.step == "measure":
        options = given.seconds, given.seed, given.processes, given.field, given.shipped
        with _open(given.file, "a") as file:
            for row in measure(*options):
                print(json.dumps(row), file=file, flush=True)
        return
    rows: list[dict[str, Any]] = []
    for path in given.files:
        with _open(path, "r") as file:
            rows += map(json.loads, file)
    timed = {text for row in rows for text in row["times"]}
    tilings = {tiling_of(KernelDesc.parse(text)) for text in timed}
    for report in fit(rows, given.afresh) if given.step == "fit" else cover(given.shapes, tilings):
        print(report, flush=True)


if __name__ == "__main__":
    main()
