"""`export_model`: more precisions for a finished model, and TensorRT engines for this machine."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from potstill.artifact import (
    SAMPLE_FILE,
    SEEN_FILE,
    SELF_CHECK_FILE,
    TENSORRT_INT8,
    Artifact,
    Variant,
    onnx_file,
)
from potstill.config import DataSettings, ExportSettings
from potstill.config.files import validate
from potstill.data.catalog import Catalog, split_catalog, unlabelled_photos
from potstill.data.joining import joined_catalog
from potstill.data.labels import read_source
from potstill.data.model_data import data_settings, with_run_columns
from potstill.data.photos import Photos
from potstill.data.unlabelled import is_unlabelled, unlabelled_catalog
from potstill.errors import BadInput, CannotMeasure, CheckFailed, require_extra
from potstill.export import privacy
from potstill.export.cpu_runtimes import is_measured_here, measure_on_cpu
from potstill.export.data_sources import run_data
from potstill.export.engines import build_engines
from potstill.export.parity_images import ExportImages, HeldOut, MorePhotos
from potstill.export.results import ExportResult
from potstill.export.self_check import add_self_check
from potstill.export.triton.repository import DEFAULT_NAME, Repository
from potstill.export.variants import add_variants, calibration_pixels
from potstill.outputs import PathLike
from potstill.progress import say
from potstill.report.card import write_card
from potstill.runtime.opening import RuntimeOptions, served_on_cpu
from potstill.runtime.self_check import carried_images
from potstill.spec import Precision
from potstill.store import Store, locked, make_key

# Data that is new to the model is needed for checking more than for calibrating.
_VAL_SHARE_OF_NEW_DATA = 0.45
# Enough to calibrate on some hundreds, and to count changed decisions to a third of a per cent.
_MOST_UNLABELLED = 2000


def export_model(
    model: PathLike,
    precisions: str | Sequence[str] = (),
    *,
    tensorrt: bool = False,
    strip: bool = False,
    triton: PathLike | None = None,
    triton_name: str = DEFAULT_NAME,
    data: PathLike | None = None,
    device: str | None = None,
    **options: Any,
) -> ExportResult:
    """Add files to the model's folder, all at once. With `strip`, remove the photos and paths that it holds.

    On a kind of CPU, or with a version of OpenVINO, that is new to the model, it also measures what should serve there.
    `data` has labelled photos to check with, and `unlabelled` lists folders of others. Without either, the run's own
    data serves if this machine still has it. Raises `CheckFailed` if a file is rejected, and `CannotMeasure` if the
    photos are too few to check one. Both carry the result.

    `triton` is a folder to write a Triton model repository to, in which the model is called `triton_name`. It gets the
    file of the one precision given, by default FP32, or with `tensorrt` that file's engine, by default FP16's.
    """
    require_extra("cpu", "onnxruntime")
    usual = [] if (strip or triton) and not tensorrt else ["fp16"]
    wanted = validate(ExportSettings, {"precisions": precisions or usual}, "--precision").precisions or []
    repository = Repository.checked(Path(triton), triton_name, wanted) if triton else None
    artifact = Artifact.open(model)
    if artifact.remote and not repository:
        raise BadInput(
            f"{artifact.remote} is not on this machine, so it cannot be changed. Export a copy of {artifact.folder}."
        )
    # The store's copy of a remote model must stay as it was fetched.
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(artifact.folder, Path(scratch) / "model") if artifact.remote else artifact.folder
        result = _export(folder, wanted, tensorrt, strip, repository is not None, data, device, options)
        if repository:
            repository.write(Artifact.open(folder), wanted[0] if wanted else "fp32", tensorrt, device)
    result["model"], result["triton"] = artifact.name, str(triton) if triton else None
    return result


def _export(
    folder: Path,
    wanted: Sequence[Precision],
    tensorrt: bool,
    strip: bool,
    only_if_missing: bool,
    data: PathLike | None,
    device: str | None,
    options: Mapping[str, Any],
) -> ExportResult:
    """With `only_if_missing`, a model that has the wanted files is neither quantised nor timed again."""
    store = Store()
    with locked(store.root / "exports" / make_key(folder.resolve())):
        artifact = Artifact.open(folder)
        if tensorrt:
            RuntimeOptions("tensorrt", "fp16", device).resolve(artifact)
        artifact.settle()
        variants, served_before = artifact.manifest.variants, served_on_cpu(artifact)
        # FP32 is the source of all others, and a finished FP16 file would only come out the same again.
        lacks_int8 = not only_if_missing or (tensorrt and TENSORRT_INT8 not in variants)
        missing = [p for p in wanted if (p == "int8" and lacks_int8) or not (p in variants and variants[p].passed)]
        for precision in set(wanted) - set(missing):
            artifact.file(onnx_file(precision))
        attempted: dict[str, Variant] = {}
        engines = {}
        measures = bool(missing) or not (strip or tensorrt or only_if_missing or is_measured_here(artifact))
        if measures or tensorrt:
            if not missing:
                add_self_check(artifact)
            images = _images(artifact, data, options, store, missing)
            attempted = _add_precisions(artifact, missing, images)
            if measures:
                measure_on_cpu(artifact, images.calibration, images.splits, images.more)
            if tensorrt:
                engines = build_engines(artifact, wanted, device, images)
        lacks_images = not (only_if_missing or artifact.has(SAMPLE_FILE) or artifact.has(SELF_CHECK_FILE))
        if measures or tensorrt or strip or lacks_images:
            _finish(artifact, strip)
    if (served := served_on_cpu(artifact)) != served_before:
        say(
            f"On this kind of CPU, the model now serves its {served.precision} file with {served.backend} instead of "
            f"{served_before.precision} with {served_before.backend}. Gate it again."
        )
    result: ExportResult = {
        "model": str(folder),
        "model_id": artifact.id,
        "serves_on_cpu": served.precision,
        "cpu_backend": served.backend,
        "variants": {name: variant.model_dump() for name, variant in (variants | attempted).items()},
        "engines": engines,
        "triton": None,
    }
    needed = [TENSORRT_INT8 if tensorrt and precision == "int8" else precision for precision in wanted]
    _raise_unless_passed({name: (variants | attempted)[name] for name in needed}, result)
    return result


def _add_precisions(artifact: Artifact, precisions: Sequence[Precision], images: ExportImages) -> dict[str, Variant]:
    """Returns what came of each attempt, which for a rejected one may not be what the model keeps."""
    attempted = {}
    for precision in precisions:
        say(f"Exporting in {precision}, and checking parity")
        limits = artifact.parity_limits(precision)
        for name, variant, _ in add_variants(
            artifact, precision, images.calibration, images.splits, limits, images.more
        ):
            attempted[name] = variant
            if artifact.manifest.variants[name] is not variant:
                say(f"  The new {name} file did not pass, so the model keeps its earlier one.")
    return attempted


def _finish(artifact: Artifact, strip: bool) -> None:
    add_self_check(artifact)
    if strip:
        privacy.strip(artifact)
        say("The model now holds no photo and no path.")
    write_card(artifact)
    artifact.save()


def _raise_unless_passed(variants: Mapping[str, Variant], result: ExportResult) -> None:
    rejected = [name for name, variant in variants.items() if not (variant.passed or variant.undecided)]
    rejected += [f"the {name} engine" for name, engine in result["engines"].items() if engine["parity"]["failures"]]
    if rejected:
        raise CheckFailed(f"Rejected by the parity check: {', '.join(rejected)}. The other files are usable.", result)
    for name, variant in variants.items():
        if variant.undecided:
            cause = variant.parity["val"].failures[0]
            raise CannotMeasure(f"No {name} file was made: {cause}. Give more photos with --data.", result)


def _images(
    artifact: Artifact, data: PathLike | None, options: Mapping[str, Any], store: Store, precisions: Sequence[str]
) -> ExportImages:
    unlabelled: Photos | None = None
    folders = options.get("unlabelled") or ()
    first_folder = folders if isinstance(folders, str | Path) else next(iter(folders), None)
    source = first_folder if data is None else data
    if source is not None:
        shares = {key: artifact.manifest.recipe["data"][key] for key in ("val_share", "test_share")}
        settings, rules = data_settings(artifact, source, shares | dict(options)), None
    elif found := run_data(artifact, store):
        settings, rules = found
        settings = settings.model_copy(update={"unlabelled": [path for path in settings.unlabelled if path.is_dir()]})
    else:
        return _carried(artifact, precisions)
    # Only a run with a finished model as its teacher can have done without labels.
    if is_unlabelled(settings) and (rules is None or artifact.manifest.recipe["teachers"][0]["mode"] == "ready"):
        catalog = _unlabelled_catalog(settings, store)
    else:
        catalog = _given_catalog(artifact, settings, store) if rules is None else joined_catalog(settings, rules, store)
        if "int8" in precisions and settings.unlabelled:
            unlabelled = unlabelled_photos(settings.unlabelled, catalog, store)
    for note in catalog.notes:
        say(f"  {note}")
    train, val, test = (catalog.split(name) for name in ("train", "val", "test"))
    if not (len(train) and len(val)):
        raise BadInput(
            f"{settings.source} needs training images to calibrate with and validation images to check with."
        )
    parts = {"val": val, "test": test} if len(test) else {"val": val}
    wanted = artifact.manifest.spec.input
    return ExportImages(
        calibration_pixels(train.photos, wanted.size, store, wanted.resizing),
        {name: HeldOut.by_fp32_file(artifact, part.photos, part, store) for name, part in parts.items()},
        MorePhotos(train, unlabelled, artifact, store),
    )


def _unlabelled_catalog(settings: DataSettings, store: Store) -> Catalog:
    shares = {"val_share": _VAL_SHARE_OF_NEW_DATA, "test_share": 0}
    catalog = unlabelled_catalog(settings.model_copy(update=shares), store)
    catalog.notes.append("The photos have no labels, so parity compares scores and decisions, and no metric.")
    return catalog.take(np.arange(min(len(catalog), _MOST_UNLABELLED)))


def _given_catalog(artifact: Artifact, settings: DataSettings, store: Store) -> Catalog:
    heads = artifact.manifest.spec.heads
    table = read_source(settings)
    settings = with_run_columns(settings, artifact, table)
    catalog = split_catalog(settings, store, heads, table=table)
    if np.isin(catalog.photos.fingerprints["id"], np.load(artifact.file(SEEN_FILE))["id"]).any():
        return catalog
    return split_catalog(settings.model_copy(update={"val_share": _VAL_SHARE_OF_NEW_DATA}), store, heads)


def _carried(artifact: Artifact, precisions: Sequence[str]) -> ExportImages:
    """Drawn images can check an engine against its file, but a new file is made and checked with photos."""
    carried = carried_images(artifact)
    if carried is None or "int8" in precisions or (precisions and not artifact.has(SAMPLE_FILE)):
        if artifact.manifest.is_imported:
            raise BadInput(
                "This needs photos like those that the model will see. Add --data DATA, or if they have no labels, "
                "--unlabelled FOLDER."
            )
        source = artifact.manifest.recipe["data"]["source"]
        raise BadInput(f"This needs labelled photos, and the run's data, {source}, is not here. Add --data DATA.")
    pixels, expected = carried
    return ExportImages(pixels, {"val": HeldOut(pixels, expected, None)})
