"""`import_model`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from potstill import machine
from potstill.artifact import IMPORT_KEY, SEEN_FILE, Artifact, Manifest, is_model_folder, onnx_file
from potstill.config import DataSettings, ExportSettings
from potstill.config.files import validate
from potstill.data.fingerprints import FINGERPRINT
from potstill.errors import BadInput, CheckFailed, first_few, require_extra
from potstill.export.naming import name_last_layer
from potstill.export.parity_images import HeldOut
from potstill.export.privacy import remove_paths
from potstill.export.self_check import add_self_check
from potstill.export.variants import add_variants
from potstill.importing.converted import Converted, comparison_images
from potstill.importing.description import Description
from potstill.importing.from_onnx import from_onnx
from potstill.importing.results import ImportResult
from potstill.locations import is_url, locate
from potstill.outputs import Output, PathLike
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.report.card import write_card
from potstill.spec import Architecture

_PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")


def import_model(
    source: PathLike,
    out: PathLike,
    *,
    classes: Sequence[str] | PathLike | None = None,
    size: int | None = None,
    mean: Sequence[float] | float | str | None = None,
    std: Sequence[float] | float | str | None = None,
    scale: float | None = None,
    bgr: bool | None = None,
    resize: str | None = None,
    resize_to: int | None = None,
    filter: str | None = None,
    multi_label: bool | None = None,
    scores: str | None = None,
    output: str | None = None,
    head: str | None = None,
) -> ImportResult:
    """Make the model folder `out` from an ONNX file, or from a timm or transformers classifier's folder or name.

    The other arguments are the options of `potstill import`. They supply what the source does not state, and overrule
    what it does. Raises `BadInput` for what cannot be known, and `CheckFailed` if the result differs from the source.
    """
    options = {"classes": classes, "size": size, "mean": mean, "std": std, "scale": scale, "bgr": bgr}
    options |= {"resize": resize, "resize_to": resize_to, "filter": filter, "multi_label": multi_label}
    options |= {"scores": scores, "output": output, "head": head}
    given = validate(Description, {key: value for key, value in options.items() if value is not None}, "import")
    require_extra("cpu", "onnxruntime")
    target = Output(Path(out), "import")
    target.check_folder()
    if is_url(str(source)):
        raise BadInput(f"{locate(str(source))} is a URL. Download the file, or give a hub model's name, as OWNER/NAME.")
    say(f"Importing {source}")
    converted = _convert(source, given)
    name = str(Path(source).resolve() if Path(source).exists() else source)
    with target.replacing_folder() as staged:
        artifact = _write_model(staged, converted, name, given)
    return {
        "model": str(out),
        "model_id": artifact.id,
        "spec": converted.spec.model_dump(mode="json"),
        "parity": artifact.manifest.variants["fp32"].parity["val"].model_dump(),
    }


def _convert(source: PathLike, given: Description) -> Converted:
    path = Path(source)
    if is_model_folder(path):
        raise BadInput(f"{path} is a potstill model already. Use it as it is.")
    if path.suffix.lower() in (*_PICKLES, ".safetensors", ".h5", ".keras") and not path.is_dir():
        raise BadInput(
            f"{path} is not an ONNX file. Export the model to ONNX, or give the folder that save_pretrained() or "
            "timm.models.save_for_hf() writes."
        )
    if path.is_dir() and not any(path.glob("*.safetensors")):
        files = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
        if len(files) > 1:
            raise BadInput(f"{path} holds several ONNX files: {first_few([file.name for file in files])}. Give one.")
        path = files[0] if files else path
    if path.is_file() or path.suffix.lower() == ".onnx":
        return from_onnx(path, given)
    require_extra("train", "torch", "timm", "transformers", "onnxscript")
    from potstill.importing.from_library import from_library

    return from_library(str(source), given)


def _write_model(folder: Path, converted: Converted, name: str, given: Description) -> Artifact:
    spec, fp32 = converted.spec, onnx_file("fp32")
    recipe = {
        IMPORT_KEY: {"source": name, **given.model_dump(mode="json", exclude_defaults=True, exclude={"classes"})},
        "data": DataSettings(source=Path()).model_dump(mode="json", include={"val_share", "test_share"}),
        "export": ExportSettings.model_validate({}).model_dump(mode="json"),
    }
    origin = {"role": "imported", "name": name, "licence": converted.licence, "sha256": converted.weights_sha256}
    manifest = Manifest(
        spec=spec,
        architecture=Architecture(size=spec.input.size),
        recipe=recipe,
        data_digest="",
        backbones=[origin],
        machine=machine.describe(),
    )
    artifact = Artifact(folder, manifest)
    folder.mkdir()
    name_last_layer(converted.model)
    onnx.save(converted.model, folder / fp32)
    np.save(folder / SEEN_FILE, np.empty(0, FINGERPRINT))
    for file in (fp32, SEEN_FILE):
        artifact.register(file)
    remove_paths(artifact)

    pixels = comparison_images(spec.input.size)
    images = HeldOut(pixels, Predictions([""] * len(pixels), spec.heads, converted.expected), None)
    ((_, variant, _),) = add_variants(artifact, "fp32", pixels, {"val": images}, artifact.parity_limits("fp32"))
    if not variant.passed:
        failures = "; ".join(variant.parity["val"].failures)
        raise CheckFailed(f"The converted model does not give the answers of {name}: {failures}. Nothing was written.")
    say("  Recording its answers for the self-check")
    add_self_check(artifact)
    write_card(artifact)
    artifact.save()
    return artifact
