"""`potstill evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_result


def evaluate(
    model: shared.Model,
    data: Annotated[str, Argument(help="Class folders, a label table or shards, by path or URL.", show_default=False)],
    as_json: shared.AsJson = False,
    report: Annotated[
        Path | None,
        Option("--report", "--out", help="Also write an HTML report with plots and thumbnails to this file."),
    ] = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
    rooms: shared.Rooms = None,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Score a model on labelled images that it has not seen."""
    from potstill.report.measurements import evaluation_tables
    from potstill.tours.report import tour_error_tables

    options = shared.data_options(labels, group, root, empty, skip_missing)
    options |= {"rooms": rooms, "report": report}
    result = potstill.evaluate(model, data, **options, **shared.running_options(backend, precision, device, threads))
    show_result(result, as_json, lambda result: [*evaluation_tables(result), *tour_error_tables(result)])
