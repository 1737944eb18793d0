"""`potstill.evaluate`."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from potstill.artifact import Artifact
from potstill.benchmarks.results import EvaluateResult, describe_setup
from potstill.data.catalog import Catalog
from potstill.data.frames import frame_library
from potstill.data.holdout import Holdout, read_holdout
from potstill.data.labels import read_source
from potstill.data.model_data import data_settings, with_run_columns
from potstill.data.rooms import NO_ROOM
from potstill.data.stored_frames import Frame, stored
from potstill.errors import BadInput
from potstill.evaluation.metrics import Outcomes
from potstill.locations import locate
from potstill.outputs import Output, PathLike
from potstill.progress import say
from potstill.runtime.opening import RuntimeOptions, open_runner
from potstill.runtime.predictor import Predictor
from potstill.spec import Head, name_key, spelled_like
from potstill.store import Store
from potstill.tours.grouping import tour_embedding
from potstill.tours.scoring import tour_error


def evaluate(
    model: PathLike,
    data: PathLike | Frame,
    *,
    report: PathLike | None = None,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> EvaluateResult:
    """Score a model on labelled images that it has not seen. `options` are the data keys that `run` takes.

    `report` is an HTML file to write. With `rooms` or `pairs`, the result also has the tour error.
    """
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--report {report} is not an HTML file. End it with .html.")
    page = Output(Path(report), "evaluate", "--report") if report else None
    if page:
        page.check()
    artifact = Artifact.open(model)
    runner = open_runner(artifact, RuntimeOptions(backend, precision, device, threads).resolve(artifact))
    holdout = holdout_for(artifact, None, data, options)
    catalog = holdout.judged
    started = time.perf_counter()
    predictions = Predictor(artifact.manifest.spec, runner).score(catalog.photos)
    serving = {"setup": str(runner.setup), "files_per_second": len(catalog) / (time.perf_counter() - started)}
    outcomes = Outcomes.by_head(predictions, catalog)
    notes = [
        f"The data has no labels for the head {head.name!r}."
        for head in artifact.manifest.spec.heads
        if head.name not in outcomes
    ]
    if tour_embedding(artifact.manifest.spec) is None and (catalog.rooms != NO_ROOM).any():
        notes.append("The model has no tour error, since tours need an embedding and a single-label head.")
    for note in notes:
        say(note)
    counts = holdout.counts()
    result: EvaluateResult = {
        "model": artifact.name,
        "model_id": artifact.id,
        "setup": describe_setup(runner.setup),
        "images": counts["images"],
        "left_out_as_seen": counts["left_out_as_seen"],
        "unreadable": counts["unreadable"],
        "notes": catalog.notes + notes,
        "heads": {name: head.details() for name, head in outcomes.items()},
        "tour": tour_error(artifact.manifest.spec, predictions, catalog),
    }
    if page:
        from potstill.report.findings import write_evaluation

        with page.replacing() as partial:
            name = "a data frame" if frame_library(data) else str(locate(data))
            shown = {**result, "data": name, "serving": serving}
            write_evaluation(partial, artifact.manifest, shown, catalog, predictions)
    return result


def holdout_for(
    model: Artifact,
    baseline: Artifact | None,
    data: PathLike | Frame,
    options: Mapping[str, Any],
    doubted_rules: Collection[str] = (),
) -> Holdout:
    """The images that neither model has seen, labelled for the heads of `model`."""
    data, artifacts = stored(data, options), [model]
    heads = model.manifest.spec.heads
    if baseline:
        artifacts.append(baseline)
        heads = _with_baseline(heads, spelled_like(baseline.manifest.spec.heads, heads))
    table = read_source(data_settings(model, data, options))
    settings = [with_run_columns(data_settings(artifact, data, options), artifact, table) for artifact in artifacts]
    # A model that was trained without groups must not get the other's listings counted as independent or unseen.
    more_groups = [other.group for other in settings if other.group and other.group != settings[0].group]
    store = Store.shared_or_temporary()
    holdout = read_holdout(table, settings[0], store, heads, artifacts, more_groups, doubted_rules)
    for head in heads:
        _note_unknown_classes(head, holdout.judged)
    holdout.judged.notes.extend(
        f"{artifact.id} was imported, so it is not known which images it has seen. Make sure that these are new to it."
        for artifact in {artifact.id: artifact for artifact in artifacts if artifact.manifest.is_imported}.values()
    )
    say(f"{holdout}.")
    for note in holdout.judged.notes:
        say(f"  {note}")
    return holdout


def _with_baseline(heads: Sequence[Head], baseline_heads: Sequence[Head]) -> tuple[Head, ...]:
    """The heads with both models' classes. The baseline's rules pick the rows, so that a lost answer is a loss."""
    baseline_by_name = {head.name: head for head in baseline_heads}
    merged = []
    for head in heads:
        if earlier := baseline_by_name.get(head.name):
            known = head.positions()
            classes = (*head.classes, *(name for name in earlier.classes if name_key(name) not in known))
            head = head.model_copy(update={"classes": classes, "parent": earlier.parent, "when": earlier.when})
        merged.append(head)
    return tuple(merged)


def _note_unknown_classes(head: Head, catalog: Catalog) -> None:
    for as_read in catalog.with_heads([head.name]).heads:
        if images := (catalog.targets[head.name][:, len(head.classes) :] == 1).any(axis=1).sum():
            names = ", ".join(as_read.classes[len(head.classes) :][:10])
            catalog.notes.append(f"{images} images have a class that {head.name!r} lacks, and count as errors: {names}")
