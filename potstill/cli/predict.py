"""`potstill predict`."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.errors import BadInput
from potstill.progress import progress, say

if TYPE_CHECKING:
    from potstill.outputs import Output
    from potstill.runtime.inputs import Item, TableOptions
    from potstill.runtime.predictor import Predictor, Row


def predict(
    model: shared.Model,
    paths: Annotated[
        list[str], Argument(help="Images, folders, archives, shards or tables, by path or URL.", show_default=False)
    ],
    out: Annotated[
        str | None,
        Option(
            help="The .csv, .jsonl or .parquet file to write, or with --ray a folder. By default, CSV goes to "
            "standard output."
        ),
    ] = None,
    scores: Annotated[bool, Option("--scores", help="Add a column with each class's score.")] = False,
    embeddings: Annotated[bool, Option("--embeddings", help="Add each image's embedding.")] = False,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Continue an interrupted job: keep the rows that --out holds, and label the remaining images.",
        ),
    ] = False,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy this column of the input table to the output. Repeatable."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on the Ray cluster at this address, or at auto, and write Parquet files."),
    ] = None,
    root: shared.Root = None,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Label images: one row each, in input order."""
    from potstill.outputs import Output
    from potstill.runtime.inputs import TableOptions
    from potstill.runtime.resuming import Kept, skip_written
    from potstill.runtime.tally import Tally

    running = shared.running_options(backend, precision, device, threads)
    if ray is not None:
        if not out or Path(out).suffix.lower() in (".csv", ".jsonl"):
            raise BadInput("--ray writes a folder of Parquet files. Name it with --out FOLDER.")
        row_options: dict[str, Any] = {"scores": scores, "embeddings": embeddings, "keep": keep or (), "root": root}
        potstill.predict_on_ray(model, paths, out, address=ray, **row_options, **running)
        return
    suffix = Path(out).suffix.lower() if out else ".csv"
    if suffix not in (".csv", ".jsonl", ".parquet"):
        raise BadInput(f"--out {out} has no known format. End it with .csv, .jsonl or .parquet.")
    if resume and suffix == ".parquet":
        raise BadInput("A Parquet file is written whole or not at all. For --resume, end --out with .csv or .jsonl.")
    if resume and not out:
        raise BadInput("--resume needs the output file of the interrupted job. Add --out FILE.")
    output = Output(Path(out), "predict") if out else None
    if output and not resume:
        output.check()
    options = TableOptions.of(keep or (), root)
    sources, total = _open(paths, options)
    predictor = potstill.load(model, **running)
    say(f"Using model {predictor.model_id} with {predictor.runner.setup}")
    if embeddings:
        predictor.require_embeddings()
    as_lines = suffix == ".jsonl"
    by_class = scores or as_lines
    columns = options.among(predictor.columns(by_class, embeddings))
    kept = Kept()
    if output and resume and output.path.is_file():
        kept = skip_written(output, predictor, sources, columns, as_lines)
        say(f"Keeping {kept.rows:,} rows of model {predictor.model_id}")
    total -= kept.rows
    tally = Tally(predictor.spec)
    started = time.perf_counter()
    with (
        _writer(output, predictor, columns, options.keep, kept.bytes) as write,
        progress("Labelling", total) as advance,
    ):
        for row in predictor.label_all(sources, embeddings, by_class):
            write(row)
            tally.add(row)
            if row["error"]:
                say(f"  {row['path']}: {row['error']}")
            if out or not sys.stdout.isatty():
                advance(1)
    seconds = time.perf_counter() - started
    say(tally.summary(seconds))


def _open(places: list[str], options: "TableOptions") -> tuple[Iterator["Item"], int]:
    """The images, and about how many they are. Raises `BadInput` if there can be none."""
    from potstill.locations import locate
    from potstill.runtime.inputs import images_at

    inputs = [images_at(place, options, may_ask=len(places) == 1) for place in places]
    total = sum(map(length_hint, inputs))
    # A pattern is no file. An image's URL is not asked for twice: if it is missing, its row says so.
    if inputs == [[place] for place in places] and not any(Path(place).exists() for place in places):
        raise BadInput(f"{places[0]} does not exist. Check the path.")
    if not total:
        raise BadInput(f"{locate(places[0])} holds no images. Check the path.")
    return chain.from_iterable(inputs), total


@contextmanager
def _writer(
    output: "Output | None", predictor: "Predictor", columns: list[str], carried: Collection[str], kept_bytes: int
) -> Iterator[Callable[["Row"], object]]:
    """Yield a function that writes one row, in the format that the output's name asks for."""
    from potstill.runtime.parquet_writing import column_types, parquet_writer
    from potstill.runtime.writing import csv_writer, json_lines_writer

    suffix = output.path.suffix.lower() if output else ".csv"
    if output and suffix == ".parquet":
        types = column_types(predictor.spec, carried)
        with output.replacing() as partial, parquet_writer(partial, columns, types) as write:
            yield write
        return
    with output.appending(predictor.model_id, kept_bytes) if output else nullcontext(sys.stdout.write) as append:
        if suffix == ".jsonl":
            yield json_lines_writer(append, carried)
        else:
            yield csv_writer(append, columns, not kept_bytes, carried)
