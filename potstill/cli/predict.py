"""`potstill predict`."""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.errors import BadInput
from potstill.progress import progress, say


def predict(
    model: shared.Model,
    paths: Annotated[list[Path], Argument(help="Image files, or folders of them.", show_default=False)],
    out: Annotated[Path | None, Option(help="FILE.csv or FILE.jsonl. By default CSV on standard output.")] = None,
    scores: Annotated[bool, Option("--scores", help="Add a column per class.")] = False,
    embeddings: Annotated[bool, Option("--embeddings", help="Add each image's embedding.")] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the rows that --out holds, and go on after them.")] = False,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Label images: one row each, in input order."""
    from potstill.outputs import Output
    from potstill.runtime.predictor import expand
    from potstill.runtime.resuming import Kept, skip_written
    from potstill.runtime.tally import Tally
    from potstill.runtime.writing import csv_writer, json_lines_writer

    if out and out.suffix.lower() not in (".csv", ".jsonl"):
        raise BadInput(f"--out {out} has no known format. End it with .csv or .jsonl.")
    if resume and not out:
        raise BadInput("--resume needs the file to go on with. Add --out FILE.")
    output = Output(out, "predict") if out else None
    if output and not resume:
        output.check()
    total = sum(1 for _ in expand(paths))
    if not total or not any(path.exists() for path in paths):
        raise BadInput(f"{paths[0]} {'holds no images' if paths[0].exists() else 'does not exist'}. Check the path.")
    predictor = potstill.load(model, **shared.running_options(backend, precision, device, threads))
    say(f"Using model {predictor.model_id} with {predictor.runner.setup}")
    if embeddings:
        predictor.require_embeddings()
    sources = expand(paths)
    as_lines = out is not None and out.suffix.lower() == ".jsonl"
    by_class = scores or as_lines
    columns = predictor.columns(by_class, embeddings)
    kept = Kept()
    if output and resume and output.path.is_file():
        kept = skip_written(output, predictor, sources, columns, as_lines)
        say(f"Keeping {kept.rows:,} rows of model {predictor.model_id}")
    total -= kept.rows
    tally = Tally(predictor.spec)
    started = time.perf_counter()
    target = output.appending(predictor.model_id, kept.bytes) if output else nullcontext(sys.stdout.write)
    with target as append, progress("Labelling", total) as advance:
        write = json_lines_writer(append) if as_lines else csv_writer(append, columns, header=not kept.bytes)
        for row in predictor.label_all(sources, embeddings, by_class):
            write(row)
            tally.add(row)
            if row["error"]:
                say(f"  {row['path']}: {row['error']}")
            if out or not sys.stdout.isatty():
                advance(1)
    seconds = time.perf_counter() - started
    say(tally.summary(seconds))
