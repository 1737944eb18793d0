"""From a trained student to the model folder, with every exported file checked and timed."""

import shutil
from pathlib import Path

import numpy as np

from potstill import machine
from potstill.artifact import (
    BACKBONE_FOLDER,
    SAMPLE_FILE,
    SEEN_FILE,
    WEIGHTS_FILE,
    Artifact,
    Manifest,
    onnx_file,
)
from potstill.export.parity_images import HeldOut, MorePhotos
from potstill.export.privacy import remove_paths
from potstill.export.self_check import add_self_check
from potstill.export.tracing import TRACING_VERSION, export_fp32
from potstill.export.variants import add_variants, calibration_pixels, time_on_cpu
from potstill.models.classifier import save_weights
from potstill.models.sources import CONFIG_FILES, fetch
from potstill.pipeline.plan import Plan
from potstill.pipeline.results import Scoreboard
from potstill.report.tables import export_name, verdict
from potstill.spec import Precision
from potstill.store import make_key
from potstill.student.training import Student


def assemble(board: Scoreboard, student: Student, folder: Path) -> Artifact:
    """Adds the exported files' rows to the board. The manifest is not saved yet, so the folder cannot be loaded."""
    plan = board.plan
    data, store, settings = plan.data, plan.context.store, plan.recipe.export
    artifact = _start(plan, student, folder)
    size = student.spec.input.size
    splits = {
        name: HeldOut(part.photos.pixels(size, store), student.predict(part.photos, plan.context), part)
        for name, part in (("val", data.val), ("test", data.test))
        if len(part)
    }
    sample = np.arange(min(settings.sample_images, len(data.val)))
    if len(sample):
        data.note(f"The model holds {len(sample)} of your photos, as `export.sample_images` asks.")
        artifact.write_arrays(
            SAMPLE_FILE, splits["val"].reference.take(sample).scores, pixels=splits["val"].pixels[sample]
        )
    calibration = calibration_pixels(data.train.photos, size, store)
    precisions: list[Precision] = list(dict.fromkeys(("fp32", *settings.precisions)))
    predictions, more = {}, MorePhotos(data.train, data.extra, artifact, store)
    for precision in precisions:
        if precision == "fp32" or artifact.manifest.variants["fp32"].passed:
            limits = settings.parity[precision]
            for name, variant, by_split in add_variants(artifact, precision, calibration, splits, limits, more):
                if variant.undecided:
                    data.note(f"No {name} file was made: {variant.parity['val'].failures[0]}.")
                else:
                    predictions[name] = by_split[data.reported[0]]
    if artifact.manifest.variants["fp32"].passed:
        add_self_check(artifact)
    time_on_cpu(artifact, calibration)
    for name in predictions:
        variant = artifact.manifest.variants[name]
        speed = next(iter(variant.images_per_second.values()), None)
        note = verdict(variant) + ", ONNX Runtime on cpu" * bool(speed)
        board.add("export", export_name(name), [predictions[name]], variant.bytes, speed, note)
    return artifact


def _start(plan: Plan, student: Student, folder: Path) -> Artifact:
    data = plan.data
    sources = {f"teacher {t.settings.name}": t.source for t in plan.teachers} | {"student": student.plan.source}
    sources |= {tags.name: fetch(t.backbone) for own in plan.teachers for t, tags in own.taggers if t.backbone}
    manifest = Manifest(
        spec=student.spec,
        student_blocks=student.plan.settings.blocks,
        student_pooling=student.plan.settings.pooling,
        student_hidden=student.plan.settings.hidden,
        recipe=plan.recipe.model_dump(mode="json"),
        data_digest=data.catalog.digest(),
        backbones=[
            {"role": role, "name": s.name, "licence": s.licence, "sha256": s.weights_sha256}
            for role, s in sources.items()
        ],
        machine=machine.describe(),
    )
    fp32, key = onnx_file("fp32"), make_key(student.key, student.spec, TRACING_VERSION)
    traced = plan.context.store.entry(
        "onnx", key, lambda entry: export_fp32(student.served, student.spec, entry / fp32)
    )
    folder.mkdir()
    shutil.copyfile(traced / fp32, folder / fp32)
    save_weights(student.served.classifier, folder / WEIGHTS_FILE)
    (folder / BACKBONE_FOLDER).mkdir()
    for name in CONFIG_FILES:
        if (student.plan.source.folder / name).exists():
            shutil.copyfile(student.plan.source.folder / name, folder / BACKBONE_FOLDER / name)
    np.save(folder / SEEN_FILE, data.seen())
    artifact = Artifact(folder, manifest)
    for path in sorted(folder.rglob("*.*")):
        artifact.register(path.relative_to(folder).as_posix())
    remove_paths(artifact)
    return artifact
