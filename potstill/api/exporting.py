"""`potstill.export_model`: more precisions for a finished model, and TensorRT engines for this machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from potstill.api import PathLike
from potstill.api.evaluating import data_settings
from potstill.artifact import SAMPLE_FILE, SEEN_FILE, TENSORRT_INT8, Artifact, onnx_file, speed_key
from potstill.benchmarks.timing import median_throughputs
from potstill.config import DataSettings, ExportSettings, HeadSettings
from potstill.config.files import validate
from potstill.data.catalog import split_catalog
from potstill.data.joining import joined_catalog
from potstill.errors import BadInput, CheckFailed, require_extra
from potstill.machine import describe
from potstill.pipeline.backends import Request, open_unchecked, processor, verdict_file
from potstill.pipeline.variants import HeldOut, add_variants, calibration_pixels, time_on_cpu
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.report.card import write_card
from potstill.runtime.onnx_cpu import OnnxCpuRunner
from potstill.store import Store, locked, make_key

# Data that is new to the model is needed for checking more than for calibrating.
_VAL_SHARE_OF_NEW_DATA = 0.45


def export_model(
    model: PathLike,
    precisions: str | Sequence[str] = (),
    *,
    tensorrt: bool = False,
    data: PathLike | None = None,
    device: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Add files to the model's folder. Raises `CheckFailed`, which carries the result, if one is rejected.

    Without `data`, the run's own data serves if it is still there, and otherwise the model's sample images.
    """
    require_extra("cpu", "onnxruntime")
    wanted = validate(ExportSettings, {"precisions": precisions or ["fp16"]}, "--precision").precisions
    folder, store = Artifact.open(Path(model)).folder, Store()
    with locked(store.root / "exports" / make_key(folder.resolve())):
        artifact = Artifact.open(folder)
        if tensorrt:
            Request("tensorrt", "fp16", device).resolve(artifact)
        variants = artifact.manifest.variants
        # FP32 is the source of all others, and a finished FP16 file would only come out the same again.
        missing = [p for p in wanted if p == "int8" or not (p in variants and variants[p].passed)]
        for precision in set(wanted) - set(missing):
            artifact.file(onnx_file(precision))
        engines = {}
        if missing or tensorrt:
            calibration, splits = _evidence(artifact, data, options, store, needs_labels="int8" in wanted)
            for precision in missing:
                say(f"Exporting in {precision}, and checking parity")
                for _ in add_variants(artifact, precision, calibration, splits, artifact.parity_limits(precision)):
                    artifact.save()
            if missing:
                time_on_cpu(artifact, calibration)
            if tensorrt:
                engines = _build_engines(artifact, wanted, device, splits["val"], calibration)
            write_card(artifact)
            artifact.save()
    result = {
        "model": str(folder),
        "variants": {name: v.model_dump() for name, v in variants.items()},
        "engines": engines,
    }
    needed = [TENSORRT_INT8 if tensorrt and precision == "int8" else precision for precision in wanted]
    rejected = [name for name in needed if not variants[name].passed]
    rejected += [f"the {name} engine" for name, engine in engines.items() if engine["parity"]["failures"]]
    if rejected:
        raise CheckFailed(f"Rejected by the parity check: {', '.join(rejected)}. The other files are usable.", result)
    return result


def _evidence(
    artifact: Artifact, data: PathLike | None, options: Mapping[str, Any], store: Store, needs_labels: bool
) -> tuple[np.ndarray, dict[str, HeldOut]]:
    spec, run_data = artifact.manifest.spec, artifact.manifest.recipe["data"]
    if data is None and not Path(run_data["source"]).exists():
        if needs_labels or not artifact.has(SAMPLE_FILE):
            raise BadInput(f"This needs labelled images, and {run_data['source']} is not here. Add --data DATA.")
        pixels, scores = artifact.arrays(SAMPLE_FILE, "pixels")
        return pixels, {"val": HeldOut(pixels, Predictions([""] * len(pixels), spec.heads, scores), None)}
    if data is None:
        settings = DataSettings.model_validate(run_data)
        rules = {name: HeadSettings(**rule) for name, rule in artifact.manifest.recipe.get("heads", {}).items()}
        catalog = joined_catalog(settings, rules, store)
    else:
        settings = data_settings(
            artifact, data, {key: run_data[key] for key in ("val_share", "test_share")} | dict(options)
        )
        catalog = split_catalog(settings, store, spec.heads)
    if data and not np.isin(catalog.photos.fingerprints["id"], np.load(artifact.file(SEEN_FILE))["id"]).any():
        catalog = split_catalog(settings.model_copy(update={"val_share": _VAL_SHARE_OF_NEW_DATA}), store, spec.heads)
    for note in catalog.notes:
        say(f"  {note}")
    parts = {name: part for name in ("train", "val", "test") if len(part := catalog.split(name))}
    if not {"train", "val"} <= parts.keys():
        raise BadInput(
            f"{settings.source} needs training images to calibrate with and validation images to check with."
        )
    calibration = calibration_pixels(parts.pop("train").photos, spec.input.size, store)
    # The FP32 file stands in for the PyTorch student, which it matched when the model was made.
    reference, splits = OnnxCpuRunner(artifact.file(onnx_file("fp32")), "fp32"), {}
    for name, part in parts.items():
        rows = part.photos.pixels(spec.input.size, store)
        splits[name] = HeldOut(rows, Predictions(part.photos.ids, spec.heads, reference.run_all(rows)), part)
    return calibration, splits


def _build_engines(
    artifact: Artifact, precisions: Sequence[str], device: str | None, val: HeldOut, pixels: np.ndarray
) -> dict[str, Any]:
    """FP16 is always among them, since INT8 becomes the default only by beating it."""
    engines: dict[str, dict[str, Any]] = {}
    passed, variants = {}, artifact.manifest.variants
    for precision in dict.fromkeys(["fp16", *precisions]):
        name = TENSORRT_INT8 if precision == "int8" else precision
        if name in variants and variants[name].passed:
            runner = open_unchecked(artifact, Request("tensorrt", precision, device).resolve(artifact))
            parity = val.check(runner, artifact.parity_limits(precision))[0]
            engines[name] = {"gpu": processor(runner.setup), "parity": parity.model_dump(), "images_per_second": None}
            variants[name].images_per_second.pop(speed_key("tensorrt", engines[name]["gpu"]), None)
            verdict_file(runner).write_text("failed" if parity.failures else "passed")
            if not parity.failures:
                passed[name] = runner
    for name, speed in median_throughputs(passed, pixels).items():
        engines[name]["images_per_second"] = speed
        variants[name].images_per_second[speed_key("tensorrt", engines[name]["gpu"])] = speed
        variants[name].machine = describe()
    return engines
