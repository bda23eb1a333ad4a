"""The verbs that take a workload: explain, check, bench and tune."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import plugdnn as dnn
from plugdnn.backend import printable, tuning_file
from plugdnn.cli import models
from plugdnn.cli.arguments import SharedArguments
from plugdnn.cli.cache import store
from plugdnn.cli.output import print_json, print_table, with_progress
from plugdnn.cli.running import Runner
from plugdnn.workloads import LayerInstance

Record = dict[str, Any]
MISMATCH = 1


def explain(given: SharedArguments) -> None:
    """Rank the algorithms for each layer, and give every objection. Of a model, its steps too."""

    def explained(instance: LayerInstance) -> Iterator[Record]:
        for pattern in given.patterns:
            text = instance.explain(algo=pattern, **given.options)
            fields = ("algo", "variants", "steps", "workspace_bytes", "tuned", "remark")
            ranking = [{name: getattr(each, name) for name in fields} for each in text.ranking]
            if not ranking and not text.objections:
                instance.plan(algo=pattern)  # It raises the error that lists the names there are.
            yield {"ranking": ranking, "objections": text.objections, "text": str(text)}

    records = _for_each_instance(given.instances(runs_models=True), "explaining", explained)
    wholes = models.describe(given, has_layers=bool(records))
    if given.as_json:
        _print_document(given, records, models=wholes)
    else:
        print("\n\n".join(f"{printable(r['layer'])}: {r['text']}" for r in records))
        models.print_described(wholes)


def check(
    given: SharedArguments,
    variants: Annotated[bool, typer.Option("--variants", help="Check every variant.")] = False,
) -> None:
    """Compare every algorithm that applies with the reference. Exits 1 on a mismatch."""
    options = given.options | {"exact": False, "reproducible": False}

    def checked(instance: LayerInstance) -> Iterator[Record]:
        runner = Runner(instance, options)
        for algo in runner.applicable(given.patterns, variants) or given.patterns:
            yield _attempt(runner, algo, timed=False)

    records = _for_each_instance(given.instances(), "checking", checked)
    counts = {
        status: sum(record["status"] == status for record in records)
        for status in ("ok", "failed", "skipped")
    }
    if given.as_json:
        _print_document(given, records, counts=counts)
    else:
        rows = [(r["layer"], r["dtype"], r["algo"], _verdict(r)) for r in records]
        print_table(("layer", "dtype", "algorithm", "result"), rows)
        print(", ".join(f"{count} {status}" for status, count in counts.items()))
    _exit_by_status(records)


def bench(
    given: SharedArguments,
    every: Annotated[
        bool, typer.Option("--all", help="Time every algorithm that applies, not just the best.")
    ] = False,
    strategy: Annotated[
        str, typer.Option(help="heuristic, or profile to tune first.")
    ] = "heuristic",
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the times in a .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time and check each layer, and time a whole model. Repeat --algo or --dtype to compare."""
    if plot:
        from plugdnn.cli import chart

        chart.check_writable(plot)
    records = _measure(given, "timing", strategy, every)
    if plot and any(record["status"] == "ok" for record in records):
        chart.draw(records, given.processor.description, plot)
    _exit_by_status(records)


def tune(given: SharedArguments) -> None:
    """Find and store each layer's fastest algorithm. Later plans of that problem use it."""
    store([])  # Find out now if the results would be lost.
    _exit_by_status(_measure(given, "tuning", "profile", every=False))
    if not given.as_json:
        print(f"Stored in {tuning_file()}")


def _measure(given: SharedArguments, verb: str, strategy: str, every: bool) -> list[Record]:
    def measured(instance: LayerInstance) -> Iterator[Record]:
        runner = Runner(instance, given.options | {"strategy": strategy}, sampled=True)
        algos = (every and runner.applicable(given.patterns)) or given.patterns
        for algo in algos:
            series = (algo or "best").partition(":")[0] if every else algo or "best"
            record = _attempt(runner, algo, timed=True)
            yield record | {"series": series, "operations": instance.layer.operations}

    records = _for_each_instance(given.instances(runs_models=True), verb, measured)
    # A model has a time of its own, which the sum over its layers is not.
    totals = [] if given.model_files else _totals(records, by_dtype=bool(given.dtype))
    wholes = models.describe(given, bool(records), strategy)
    if given.as_json:
        _print_document(given, records, totals=totals, models=wholes)
        return records

    def figures(record: Record) -> tuple[str, str]:
        if not (seconds := record.get("seconds")):
            return "-", "-"
        return f"{1e6 * seconds:.1f}", f"{record['operations'] / seconds / 1e9:.1f}"

    def ran(record: Record) -> str:
        counts: Counter[str] = Counter(record["steps"])
        steps = (step + f" x{n}" * (n > 1) for step, n in counts.items())
        return " + ".join(steps) if record["status"] == "ok" else _verdict(record)

    def names(record: Record) -> tuple[str, str]:
        return record["layer"], record["problem"] * (record["problem"] != record["layer"])

    rows = [(*names(r), r["count"], r["dtype"], *figures(r), ran(r)) for r in records]
    rows += [
        ("sum of these layers", "", t["count"], t["dtype"], *figures(t), t["series"])
        for t in totals
    ]
    print(given.processor.description)
    header = ("layer", "problem", "count", "dtype", "us", "GOP/s", "algorithm")
    if rows:
        print_table(header, rows, numeric=("count", "us", "GOP/s"))
    models.print_described(wholes)
    return records


def _totals(records: list[Record], by_dtype: bool) -> list[Record]:
    """For each series, the sum over the layers that it ran, repeats counted."""
    is_mixed = not by_dtype and len({record["dtype"] for record in records}) > 1
    groups = defaultdict(list)
    for record in records:
        if record["status"] == "ok":
            groups["mixed" if is_mixed else record["dtype"], record["series"]].append(record)
    return [
        {"dtype": dtype, "series": series, "count": sum(r["count"] for r in ran)}
        | {key: sum(r["count"] * r[key] for r in ran) for key in ("seconds", "operations")}
        for (dtype, series), ran in groups.items()
    ]


def _attempt(runner: Runner, algo: str | None, timed: bool) -> Record:
    record: Record = {"algo": algo or "any", "steps": []}
    try:
        plan = runner.plan(algo)
        record = {"algo": plan.algo, "steps": plan.steps}
        if wrong := runner.mismatch(plan):
            return record | {"status": "failed", "reason": wrong}
        return record | {"status": "ok"} | ({"seconds": runner.seconds(plan)} if timed else {})
    except dnn.NoAlgorithmError as error:
        return record | {"status": "skipped", "reason": str(error)}
    except (dnn.ArgumentError, dnn.ShapeError, dnn.DTypeError, dnn.LayoutError, MemoryError):
        raise
    except Exception as error:  # One broken kernel must not hide the verdicts on the others.
        return record | {"status": "failed", "reason": f"{type(error).__name__}: {error}"}


def _for_each_instance(
    instances: list[LayerInstance], verb: str, run: Callable[[LayerInstance], Iterable[Record]]
) -> list[Record]:
    records = []
    for instance in with_progress(instances, verb, _name):
        names = [dtype.name.removeprefix("q") for dtype in instance.dtypes]
        is_usual = names == [names[0], names[0].removeprefix("u"), names[0]]
        facts = {
            "layer": _name(instance),
            "problem": str(instance.layer),
            "operator": instance.function.name,
            "count": instance.layer.count,
            "dtype": names[0] if is_usual else ":".join(names),
        }
        try:
            records += [facts | record for record in run(instance)]
        except dnn.Error as error:
            raise type(error)(f"{printable(_name(instance))}: {error}") from None
    return records


def _name(instance: LayerInstance) -> str:
    return instance.layer.name or str(instance.layer)


def _verdict(record: Record) -> str:
    if record["status"] == "ok":
        return "ok"
    # A refusal opens with the problem, which the row has already given.
    lines = record["reason"].splitlines()
    reasons = lines[1:] if record["status"] == "skipped" and lines[1:] else lines
    return f"{record['status'].upper()}: {'; '.join(line.strip() for line in reasons)}"


def _print_document(given: SharedArguments, records: list[Record], **summary: object) -> None:
    device = given.processor
    print_json(
        {"device": device.name, "hardware": device.description, "results": records, **summary}
    )


def _exit_by_status(records: list[Record]) -> None:
    statuses = {record["status"] for record in records}
    if "failed" in statuses:
        raise typer.Exit(MISMATCH)
    if statuses == {"skipped"}:
        raise dnn.NoAlgorithmError(f"nothing ran: {records[0]['reason']}")
