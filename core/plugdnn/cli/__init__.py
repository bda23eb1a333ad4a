"""The `plugdnn` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

import plugdnn as dnn
from plugdnn.cli import cache, installed, layers, models, quantization
from plugdnn.cli.arguments import on_workloads
from plugdnn.cli.output import print_message

BAD_INPUT = 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(models.run)
app.command()(quantization.quantize)
app.command()(installed.algos)
app.command()(installed.plugins)
for verb in (layers.explain, layers.check, layers.bench, layers.tune):
    app.command()(on_workloads(verb))
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"plugdnn {dnn.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run models, and list, explain, check, time and tune the kernels that they are made of."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_message("warning", message)  # type: ignore[assignment, unused-ignore]
        # Every verb names the algorithm that ran, which says as much.
        warnings.simplefilter("ignore", dnn.PerformanceWarning)
        try:
            app(arguments, prog_name="plugdnn")
        except (dnn.Error, OSError, ModuleNotFoundError, MemoryError) as error:
            print_message("error", error)
            raise SystemExit(BAD_INPUT) from None
