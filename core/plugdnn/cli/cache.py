"""`plugdnn cache`: show, export, import and clear tuning results and compiled kernels."""

import json
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import plugdnn as dnn
from plugdnn.backend import (
    TuningResult,
    cache_directory,
    get_options,
    printable,
    replacing,
    store_tuning_results,
    tuning_file,
    tuning_results,
    tuning_versions,
)
from plugdnn.cli.installed import devices_here
from plugdnn.cli.output import AsJson, print_json, print_table

FORMAT, FORMAT_VERSION = "plugdnn-tuning", 1
_LONGEST_SECONDS = 1e6
_MOST_BYTES = 1 << 28  # about half a million results

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: AsJson = False) -> None:
    """Show, export, import or clear the tuning results. Shows and clears compiled kernels too."""
    context.obj = as_json
    if context.invoked_subcommand:
        return
    results, kernels = tuning_results(), _files_in(_kernel_folders())
    nbytes = sum(path.stat().st_size for path in kernels)
    if as_json:
        print_json(
            {
                "directory": str(cache_directory()),
                "results": [result._asdict() for result in results],
                "kernels": {"files": len(kernels), "bytes": nbytes},
            }
        )
        return
    print(cache_directory())
    print(
        f"{len(results)} tuning results; {len(kernels)} compiled kernels in {nbytes / 1e6:.1f} MB"
    )
    if counts := Counter((result.device, result.versions) for result in results):
        rows = [(*key, count) for key, count in counts.items()]
        print_table(("hardware", "versions", "results"), rows, numeric=["results"])


@app.command()
def export(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(dir_okay=False)],
    as_json: AsJson = False,
) -> None:
    """Write all tuning results to a JSON file, or with - to standard output."""
    results = tuning_results()
    entries = [result._asdict() for result in results]
    text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "results": entries}, indent=1)
    if str(file) in ("-", "/dev/stdout"):
        print(text)
        return
    if lost := {*map(_key, _earlier_export(file))} - {*map(_key, results)}:
        raise dnn.ArgumentError(
            f"{file} would lose {len(lost)} results that this cache lacks. Import it first, or "
            "choose another name."
        )
    with replacing(file) as written:
        written.write(f"{text}\n".encode())
    _report(
        as_json or context.obj, f"Wrote {len(results)} results to {file}", exported=len(results)
    )


@app.command("import")
def merge(context: typer.Context, files: list[Path], as_json: AsJson = False) -> None:
    """Merge exported results into this cache. Of two for one problem, the faster is kept."""
    offered = [result for file in files for result in _read(file)]
    own = {_key(result): result for result in tuning_results()}
    best = dict(own)
    for result in offered:
        if (key := _key(result)) not in best or result.seconds < best[key].seconds:
            best[key] = result
    changed = [result for key, result in best.items() if own.get(key) != result]
    store(changed)
    added = len(best) - len(own)
    replaced, kept = len(changed) - added, len(offered) - len(changed)
    text = f"Added {added} results, replaced {replaced}, and passed over {kept} that were no faster"
    _report(as_json or context.obj, text, added=added, replaced=replaced, passed_over=kept)
    for reason, count in Counter(_reasons_unused(offered)).items():
        warnings.warn(f"{count} of {len(offered)} results {reason}", stacklevel=1)


@app.command()
def clear(context: typer.Context, as_json: AsJson = False) -> None:
    """Remove the tuning results and compiled kernels. Other files in the folder stay."""
    folders = _kernel_folders()
    results, kernels = len(tuning_results()), len(_files_in(folders))
    for path in cache_directory().glob("tuning-v*"):
        if re.fullmatch(r"tuning-v\d+\.(sqlite(-journal|-wal|-shm)?|damaged)", path.name):
            path.unlink(missing_ok=True)
    for folder in folders:
        shutil.rmtree(folder)
    text = f"Removed {results} tuning results and {kernels} compiled kernels"
    _report(as_json or context.obj, text, results=results, kernels=kernels)


def store(results: list[TuningResult]) -> None:
    if not store_tuning_results(results):
        raise dnn.ArgumentError(
            f"{tuning_file()} cannot be written. Set PLUGDNN_CACHE_DIR to a folder that can."
        )


def _reasons_unused(results: list[TuningResult]) -> Iterator[str]:
    """One for each result that plans on this machine, with the default threads, will not find."""
    hardware = list(dict.fromkeys(d["hardware"] for d in devices_here() if d["hardware"]))
    versions = tuning_versions()
    threads = get_options().resolved().threads
    for result in results:
        tuned_with = re.search(r"\bthreads=(\d+)", result.options)
        if result.device not in hardware:
            yield (
                f"will not apply here: they are for {result.device}, and this machine has "
                f"{' and '.join(hardware)}. Run `plugdnn tune` here."
            )
        elif result.versions != versions:
            yield (
                f"will not apply here: they are for {result.versions}, and this installation has "
                f"{versions}. Install the same plugins, or run `plugdnn tune` here."
            )
        elif tuned_with and tuned_with[1] != str(threads):
            yield f"apply only with {tuned_with[0]}; the default here is {threads}."


def _key(result: TuningResult) -> tuple[object, ...]:
    """All but the algorithm and its time."""
    return result[:-2]


def _kernel_folders() -> list[Path]:
    """A plugin keeps what it compiles in `<plugin>-v<format>`."""
    owned = "|".join(re.escape(plugin.name) for plugin in dnn.plugins())
    found = cache_directory().glob("*-v*")
    return [path for path in found if re.fullmatch(rf"({owned})-v\d+", path.name) and path.is_dir()]


def _files_in(folders: list[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def _earlier_export(file: Path) -> list[TuningResult]:
    try:
        return _read(file) if file.is_file() and file.stat().st_size else []
    except dnn.ArgumentError:
        raise dnn.ArgumentError(
            f"{file} exists, and is not an export that this plugdnn reads. Choose another name."
        ) from None


def _read(file: Path) -> list[TuningResult]:
    with file.open("rb") as opened:
        content = opened.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise dnn.ArgumentError(f"{file} is over {_MOST_BYTES >> 20} MiB. Is it an export?")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise dnn.ArgumentError(
            f"{file} is not JSON ({error}). Import what `plugdnn cache export` writes."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise dnn.ArgumentError(f"{file} was not written by `plugdnn cache export`.")
    if document.get("version") != FORMAT_VERSION:
        raise dnn.ArgumentError(
            f"{file} has format version {document.get('version')!r}; this plugdnn reads "
            f"{FORMAT_VERSION}. Upgrade it, or export from a release as old as this one."
        )
    entries = document.get("results")
    results = []
    for number, entry in enumerate(entries if isinstance(entries, list) else [None], 1):
        fields = entry if isinstance(entry, dict) else {}
        *texts, seconds = values = [fields.get(name) for name in TuningResult._fields]
        is_time = isinstance(seconds, int | float) and 0 <= seconds < _LONGEST_SECONDS
        if not is_time or not all(isinstance(text, str) and text.isprintable() for text in texts):
            raise dnn.ArgumentError(
                f"{file}: result {number} is damaged; it needs {', '.join(TuningResult._fields)}. "
                "Nothing was imported. Export it again."
            )
        results.append(TuningResult._make(values))
    return results


def _report(as_json: bool, text: str, **counts: int) -> None:
    print(json.dumps(counts) if as_json else printable(text))
