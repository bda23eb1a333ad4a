"""python -m plugdnn_cuda: the catalogue's descriptors, and the code of one. It needs no GPU."""

import argparse
import signal
import sys
import textwrap

from plugdnn import Error
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.runtime.compiler import compile_source


def _manual() -> str:
    entries = (
        textwrap.fill(about, 100, initial_indent=f"  {key:<11}", subsequent_indent=" " * 13)
        for key, about in KernelDesc.manual().items()
    )
    return "A descriptor is key=value words, in any order:\n" + "\n".join(entries)


def main(arguments: list[str] | None = None) -> None:
    manual = {"epilog": _manual(), "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m plugdnn_cuda", description=__doc__, **manual)  # type: ignore[arg-type]
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("descriptors", help="print the catalogue's descriptors, one a line")
    compiling = verbs.add_parser("compile", help="compile a descriptor and show its code", **manual)  # type: ignore[arg-type]
    compiling.add_argument("descriptor", help="in quotes")
    compiling.add_argument("--emit", choices=("cuda", "ptx"), default="cuda")
    given = parser.parse_args(arguments)

    if given.verb == "descriptors":
        print(*catalogue.descriptors(), sep="\n")
        return
    try:
        desc = KernelDesc.parse(given.descriptor.rpartition(".jit:")[2])
        source = source_of(desc)
        ptx = compile_source(source, desc.hw).ptx
    except Error as error:
        sys.exit(f"error: {error}")
    print(f"// {desc}\n{ptx if given.emit == 'ptx' else source.text()}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly.
    main()
