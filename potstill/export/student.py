"""`export_student`: the last stage. It makes the model folder, with every exported file checked and timed."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from potstill import machine
from potstill.artifact import (
    BACKBONE_FOLDER,
    SAMPLE_FILE,
    SEEN_FILE,
    VALIDATED_FILE,
    WEIGHTS_FILE,
    Artifact,
    Manifest,
    Variant,
    onnx_file,
)
from potstill.errors import CheckFailed
from potstill.export.cpu_runtimes import measure_on_cpu
from potstill.export.data_sources import remember_data
from potstill.export.parity_images import HeldOut, MorePhotos
from potstill.export.privacy import remove_paths
from potstill.export.publishing import check_run_folder, publish
from potstill.export.self_check import add_self_check
from potstill.export.tracing import TRACING_VERSION, export_fp32
from potstill.export.variants import add_variants, calibration_pixels
from potstill.models.classifier import save_weights
from potstill.models.devices import using_torch
from potstill.outputs import PathLike
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.report.card import write_card
from potstill.report.tables import export_name, verdict
from potstill.run_folder import MODEL, RunFolder
from potstill.runtime.opening import recorded_speed, served_on_cpu
from potstill.store import make_key
from potstill.training.plan import Plan
from potstill.training.results import ResultRow
from potstill.training.scoring import result_row
from potstill.training.trained import TrainedModel


@dataclass(frozen=True)
class ExportedModel:
    """What `export_student` returns."""

    folder: Path | None
    """The model folder, which `load`, `gate` and `serve` take. None if even the FP32 file failed parity."""
    variants: dict[str, Variant]
    """Each file that was tried, with its parity and speed."""
    results: list[ResultRow]
    """Each file's scores."""
    predictions: dict[str, Predictions]
    """Each file's probabilities for the images that it was scored on, by its name in `results`."""


@using_torch()
def export_student(
    plan: Plan, model: TrainedModel, out: PathLike, *, results: Sequence[ResultRow] = ()
) -> ExportedModel:
    """Write the model to `out/model`, in each of the recipe's precisions that passes parity.

    A model that is already there moves to `out/previous` and `out/history`, as in a run. `results` are other models'
    rows for the model card, such as those of `score_models`. Raises `CheckFailed`, which carries the result, if the
    FP32 or FP16 file fails parity.
    """
    folder = RunFolder.choose(out, "run", plan.recipe.data.source)
    check_run_folder(folder)
    say("Exporting, and checking parity")
    with folder.claimed():
        staged = folder.staging("outputs")
        artifact = _write_fp32_model(plan, model, staged / MODEL)
        predictions = _add_checked_variants(plan, model, artifact)
        variants = artifact.manifest.variants
        rows = [_result_row(plan, artifact, name, scores) for name, scores in predictions.items()]
        if variants["fp32"].passed:
            artifact.manifest.results = [dict(row) for row in (*results, *rows)]
            add_self_check(artifact)
            write_card(artifact)
            artifact.save()
            remember_data(artifact, plan.recipe, plan.context.store)
            publish(folder, staged)
    exported = ExportedModel(
        folder=folder.path / MODEL if variants["fp32"].passed else None,
        variants=variants,
        results=rows,
        predictions={export_name(name): scores for name, scores in predictions.items()},
    )
    # INT8 is an offer, so its rejection is only reported.
    if failed := [name for name, variant in variants.items() if variant.precision != "int8" and not variant.passed]:
        causes = "; ".join(variants[failed[0]].parity["val"].failures)
        raise CheckFailed(f"Parity failed for {', '.join(failed)}: {causes}. Try another student.", exported)
    return exported


def _write_fp32_model(plan: Plan, model: TrainedModel, folder: Path) -> Artifact:
    """The folder with the PyTorch student and its FP32 file. It has no manifest yet, so it cannot be loaded."""
    fp32 = onnx_file("fp32")
    key = make_key(model.key, model.spec, TRACING_VERSION)
    traced = plan.context.store.entry("onnx", key, lambda entry: export_fp32(model.module, model.spec, entry / fp32))
    folder.mkdir()
    shutil.copyfile(traced / fp32, folder / fp32)
    save_weights(model.module.classifier, folder / WEIGHTS_FILE)
    for config_file in model.plan.source.config_files:
        (folder / BACKBONE_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(config_file, folder / BACKBONE_FOLDER / config_file.name)
    np.save(folder / SEEN_FILE, plan.data.seen())
    if not model.settings.refit:
        np.save(folder / VALIDATED_FILE, plan.data.val.photos.fingerprints["id"])
    artifact = Artifact(folder, _manifest(plan, model))
    for path in sorted(folder.rglob("*.*")):
        artifact.register(path.relative_to(folder).as_posix())
    remove_paths(artifact)
    return artifact


def _manifest(plan: Plan, model: TrainedModel) -> Manifest:
    sources = {f"teacher {teacher.settings.name}": teacher.source for teacher in plan.teachers}
    sources["student"] = model.plan.source
    sources |= {tagger.embedder.name: tagger.source for teacher in plan.teachers for tagger in teacher.taggers}
    return Manifest(
        spec=model.spec,
        architecture=model.settings.architecture,
        recipe=plan.recipe_with(model.plan).model_dump(mode="json"),
        data_digest=plan.data.catalog.digest(),
        backbones=[
            {"role": role, "name": source.name, "licence": source.licence, "sha256": source.weights_sha256}
            for role, source in sources.items()
        ],
        machine=machine.describe(),
    )


def _add_checked_variants(plan: Plan, model: TrainedModel, artifact: Artifact) -> dict[str, Predictions]:
    """Returns each checked file's predictions for the reported split, from the runtime that serves it."""
    data, store, settings, size = plan.data, plan.context.store, plan.recipe.export, model.input.size
    splits = {
        name: HeldOut(part.photos.pixels(size, store), model.predict(part.photos, plan.context), part)
        for name, part in (("val", data.val), ("test", data.test))
        if len(part)
    }
    if settings.sample_images:
        rows = np.arange(min(settings.sample_images, len(data.val)))
        data.note(f"The model holds {len(rows)} of your photos, as `export.sample_images` asks.")
        artifact.write_arrays(SAMPLE_FILE, splits["val"].reference.take(rows).scores, pixels=splits["val"].pixels[rows])
    calibration = calibration_pixels(data.train.photos, size, store)
    more = MorePhotos(data.train, data.unlabelled, artifact, store)
    predictions = {}
    for precision in settings.precisions_on(plan.serving_device.type):
        limits, is_asked_for = settings.parity[precision], settings.precisions is not None
        made = add_variants(artifact, precision, calibration, splits, limits, more, for_tensorrt=is_asked_for)
        for name, variant, by_split in made:
            if by_split:
                predictions[name] = by_split[data.reported_split]
            else:
                data.note(f"No {name} file was made: {variant.parity['val'].failures[0]}.")
        if not artifact.manifest.variants["fp32"].passed:
            return predictions
    for (name, backend), by_split in measure_on_cpu(artifact, calibration, splits, more).items():
        if backend == served_on_cpu(artifact, name).backend and data.reported_split in by_split:
            predictions[name] = by_split[data.reported_split]
    return predictions


def _result_row(plan: Plan, artifact: Artifact, name: str, predictions: Predictions) -> ResultRow:
    """A file's scores and speed, with the runtime that serves it on this CPU."""
    variant = artifact.manifest.variants[name]
    speed, note = None, verdict(variant)
    if variant.images_per_second:
        setup = served_on_cpu(artifact, variant.precision)
        speed, note = recorded_speed(artifact, setup), f"{note}, {setup.row.title} on cpu"
    return result_row(plan.data, "export", export_name(name), [predictions], size=variant.bytes, speed=speed, note=note)
