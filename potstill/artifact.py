"""The model folder that a run leaves: self-contained, movable, and refused when a file does not match its hash."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from potstill.errors import BadInput
from potstill.spec import ModelSpec, Precision
from potstill.store import file_sha256, replacing

if TYPE_CHECKING:
    from potstill.config import ParityLimits

FORMAT_VERSION = 2

MANIFEST_FILE = "potstill.json"
CARD_FILE = "README.md"
WEIGHTS_FILE = "student.safetensors"
BACKBONE_FOLDER = "backbone"
SEEN_FILE = "seen.npy"
"""Fingerprints of the images that the model was trained or tuned on."""
SAMPLE_FILE = "sample.npz"
"""A few validation images (`pixels`) with the PyTorch student's scores (`scores_0`, ... by output)."""

TENSORRT_INT8 = "int8-tensorrt"

_CLEARLY_FASTER = 1.1


def onnx_file(variant: str) -> str:
    return f"model.{variant}.onnx"


def record_file(variant: str) -> str:
    """The ids of the test images (`ids`), with this file's scores for them at export (`scores_0`, ...)."""
    return f"record.{variant}.npz"


def speed_key(backend: str, processor: str) -> str:
    return f"{backend} on {processor}"


class HeadParity(BaseModel):
    metric: str
    metric_change: float


class Parity(BaseModel):
    """How one way of running the model differs from the reference, on real images."""

    images: int
    max_score_difference: float
    changed: float
    """The share of images with another decision in any head."""
    changed_beyond_ties: float
    heads: dict[str, HeadParity]
    failures: list[str]


class Variant(BaseModel):
    """One exported file. One that failed parity is on record, but its file is not kept."""

    precision: Precision
    bytes: int
    kept_in_float: list[str] = []
    parity: dict[str, Parity]
    """By split. `val` decides, and `test` is reported."""
    images_per_second: dict[str, float] = {}
    """Of the model alone, by `speed_key`."""
    machine: dict[str, Any]
    """Where it was last checked or timed."""

    @property
    def passed(self) -> bool:
        return not self.parity["val"].failures


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    spec: ModelSpec
    student_blocks: int | None
    student_pooling: Literal["own", "mean"] = "own"
    student_hidden: int | None = None
    recipe: dict[str, Any]
    """Kept as plain data, so that a model opens whatever becomes of the recipe's schema."""
    data_digest: str
    backbones: list[dict[str, Any]]
    machine: dict[str, Any]
    results: list[dict[str, Any]] = []
    variants: dict[str, Variant] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each file, by its path in the folder."""


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Artifact":
        """`folder` is the model folder, or the run's folder above it."""
        if (folder / "model" / MANIFEST_FILE).is_file():
            folder = folder / "model"
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise BadInput(f"{folder} is not a potstill model: it has no {MANIFEST_FILE}. Give a run's `model` folder.")
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{folder} has format version {values['format_version']}, and this potstill reads up to "
                    f"{FORMAT_VERSION}. Upgrade potstill."
                )
            return cls(folder, Manifest.model_validate(values))
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            cause = str(error).partition("\n")[0]
            raise BadInput(f"{path} is damaged ({cause}). Copy the model again, or repeat the run.") from error

    def fastest(self, backend: str, processor: str, usual: Precision) -> Precision:
        """`usual`, unless INT8 passed parity and measured clearly faster with this backend and processor."""
        variants, key = self.manifest.variants, speed_key(backend, processor)
        speeds = {
            v.precision: v.images_per_second[key] for v in variants.values() if v.passed and key in v.images_per_second
        }
        if speeds.get("int8", 0) > _CLEARLY_FASTER * speeds.get(usual, math.inf):
            return "int8"
        return usual if usual in variants and variants[usual].passed else "fp32"

    def parity_limits(self, precision: str) -> "ParityLimits":
        from potstill.config import ParityLimits

        return ParityLimits.model_validate(self.manifest.recipe["export"]["parity"][precision])

    def has(self, name: str) -> bool:
        return name in self.manifest.files

    def file(self, name: str) -> Path:
        """The path of a file, after checking that it is the one that was written."""
        path = self.folder / name
        if not path.is_file() or file_sha256(path) != self.manifest.files.get(name):
            state = "does not match its recorded hash" if path.is_file() else "is missing"
            raise BadInput(f"{path} {state}, so the model is refused. Copy the model again, or repeat the run.")
        return path

    def arrays(self, name: str, first: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """From the sample or the record: the array called `first`, and the scores by head."""
        with np.load(self.file(name)) as stored:
            names = {f"scores_{at}": output for at, output in enumerate(self.manifest.spec.outputs)}
            return stored[first], {names[key]: stored[key] for key in stored.files if key in names}

    def write_arrays(self, name: str, scores: dict[str, np.ndarray], **others: Any) -> None:
        numbered: dict[str, Any] = {
            f"scores_{list(self.manifest.spec.outputs).index(key)}": own for key, own in scores.items()
        }
        np.savez_compressed(self.folder / name, **others, **numbered)
        self.register(name)

    def register(self, name: str) -> None:
        self.manifest.files[name] = file_sha256(self.folder / name)

    def save(self) -> None:
        with replacing(self.folder / MANIFEST_FILE) as partial:
            partial.write_text(self.manifest.model_dump_json(indent=1), encoding="utf-8")
