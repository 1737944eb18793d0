"""`potstill.evaluate`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from potstill.api import PathLike
from potstill.artifact import SEEN_FILE, Artifact
from potstill.config import DataSettings
from potstill.config.files import validate
from potstill.config.resolve import given
from potstill.data.catalog import Catalog, unseen_catalog
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.evaluation.metrics import Outcomes
from potstill.pipeline.backends import Request, open_runner
from potstill.progress import say
from potstill.runtime.predictor import Predictor
from potstill.spec import Head, name_key
from potstill.store import Store
from potstill.touring.scoring import tour_error


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    report: PathLike | None = None,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on labelled images that it has not seen. `options` are the data keys that `run` takes.

    `report` is an HTML file to write. With `rooms` or `pairs`, the result also has the tour error.
    """
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--report {report} is not an HTML file. End it with .html.")
    artifact = Artifact.open(Path(model))
    runner = open_runner(artifact, Request(backend, precision, device, threads).resolve(artifact))
    catalog, left_out = judging_catalog([artifact], data, options)
    started = time.perf_counter()
    predictions = Predictor(artifact.manifest.spec, runner).score(catalog.photos)
    serving = {"setup": str(runner.setup), "files_per_second": len(catalog) / (time.perf_counter() - started)}
    outcomes = Outcomes.by_head(predictions, catalog)
    notes = [
        f"The data has no labels for the head {h.name!r}."
        for h in artifact.manifest.spec.heads
        if h.name not in outcomes
    ]
    for note in notes:
        say(note)
    result = {
        "model": str(artifact.folder),
        "setup": vars(runner.setup),
        "images": len(catalog),
        "left_out_as_seen": left_out,
        "notes": catalog.notes + notes,
        "heads": {name: head.details() for name, head in outcomes.items()},
        "tour": tour_error(artifact.manifest.spec, predictions, catalog),
    }
    if report:
        from potstill.report.findings import write_evaluation

        write_evaluation(Path(report), artifact.manifest, result | {"serving": serving}, catalog, predictions)
    return result


def data_settings(artifact: Artifact, data: PathLike, options: Mapping[str, Any]) -> DataSettings:
    """The run's group and room columns apply again if the table has them."""
    own = {"source": data, "pad": artifact.manifest.spec.input.pad}
    settings, run = validate(DataSettings, given(options) | own, "data"), artifact.manifest.recipe["data"]
    inherited = {key: run[key] for key in ("group", "rooms") if run.get(key) and not getattr(settings, key)}
    if inherited and settings.source.is_file():
        table = read_table(settings.source)
        return settings.model_copy(update={key: column for key, column in inherited.items() if table.find(column)})
    return settings


def judging_catalog(artifacts: Sequence[Artifact], data: PathLike, options: Mapping[str, Any]) -> tuple[Catalog, int]:
    """Images that none of the models has seen, labelled for the first model's heads, and how many were left out."""
    seen = np.concatenate([np.load(artifact.file(SEEN_FILE)) for artifact in artifacts])
    heads = _with_all_classes([artifact.manifest.spec.heads for artifact in artifacts])
    catalog, left_out = unseen_catalog(data_settings(artifacts[0], data, options), Store(), heads, seen)
    for own, read in ((own, read) for own in heads for read in catalog.heads if own.name == read.name):
        strangers = (catalog.targets[own.name][:, len(own.classes) :] == 1).any(axis=1).sum()
        if strangers:
            names = ", ".join(read.classes[len(own.classes) :][:10])
            catalog.notes.append(
                f"{strangers} images have a class that {own.name!r} lacks, and count as errors: {names}"
            )
    say(f"{len(catalog):,} images; {left_out:,} left out as seen in training or tuning.")
    for note in catalog.notes:
        say(f"  {note}")
    return catalog, left_out


def _with_all_classes(models: Sequence[Sequence[Head]]) -> list[Head]:
    heads = []
    for head in models[0]:
        theirs = (
            name for others in models[1:] for other in others if other.name == head.name for name in other.classes
        )
        more = [name for name in theirs if name_key(name) not in head.positions()]
        heads.append(head.model_copy(update={"classes": (*head.classes, *more)}))
    return heads
