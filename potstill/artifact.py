"""The model folder that a run leaves: self-contained, movable, and refused when a file does not match its hash."""

import io
import json
import math
import mmap
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, ValidationError, model_validator

from potstill.errors import BadInput, first_line
from potstill.locations.models import local_folder, remote_name
from potstill.spec import METADATA_KEY, Architecture, ModelSpec, Precision
from potstill.store import file_sha256, replacing

if TYPE_CHECKING:
    from potstill.config import ParityLimits
    from potstill.predictions import Predictions

FORMAT_VERSION = 3

MANIFEST_FILE = "potstill.json"
CARD_FILE = "README.md"
EARLIER_CARD_FILE = "README.earlier.md"
"""Formats 1 and 2 do not say whether their card was edited, so an export keeps it under this name."""
WEIGHTS_FILE = "student.safetensors"
BACKBONE_FOLDER = "backbone"
SEEN_FILE = "seen.npy"
"""Fingerprints of the images that the model was trained or tuned on."""
VALIDATED_FILE = "validated.npy"
"""The ids of those among them that it was only validated on. A run that starts from it may validate on them again."""
SELF_CHECK_FILE = "selfcheck.npz"
"""Drawn images (`pixels`), which show nothing of the user's data, with the FP32 file's scores (`scores_0`, ...)."""
SAMPLE_FILE = "sample.npz"
"""Only if asked for, and in models of formats 1 and 2: validation photos, with the PyTorch student's scores."""

TENSORRT_INT8 = "int8-tensorrt"
IMPORT_KEY = "import"
"""In the recipe of an imported model: its source, and what the user said of it."""

_CLEARLY_FASTER = 1.1
_ID_LENGTH = 8
_PENDING_FOLDER = ".pending"
"""New files wait here until the manifest names them, so that a change to a model happens whole or not at all."""


def is_model_folder(model: str | os.PathLike[str]) -> bool:
    """Whether `Artifact.open` would find a manifest here, or would look for one elsewhere."""
    if remote_name(model):
        return True
    folder = local_folder(model, MANIFEST_FILE, ())
    return (folder / MANIFEST_FILE).is_file() or (folder / "model" / MANIFEST_FILE).is_file()


def short_id(sha256: str) -> str:
    """A model's id, from the hash of its FP32 file."""
    return sha256[:_ID_LENGTH]


def onnx_file(variant: str) -> str:
    """The name of a variant's ONNX file."""
    return f"model.{variant}.onnx"


def record_file(variant: str) -> str:
    """The ids of the test images (`ids`), with this file's scores for them at export (`scores_0`, ...)."""
    return f"record.{variant}.npz"


def self_check_file(variant: str) -> str:
    """The scores that this variant gave the drawn images at export."""
    return SELF_CHECK_FILE if variant == "fp32" else f"selfcheck.{variant}.npz"


def on_runtime(variant: str, backend: str) -> str:
    """The name under which a file's scores are recorded for another runtime than the default one."""
    return f"{variant}.{backend}"


def speed_key(backend: str, processor: str) -> str:
    """What a recorded speed is filed under."""
    return f"{backend} on {processor}"


class HeadParity(BaseModel):
    """How much a head's main metric rose or fell against the reference."""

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
    images_needed: int | None = None
    """Set where the images were too few to decide. `failures` then says so."""


class EngineVerdict(BaseModel):
    """What `export --tensorrt` found for a file's engine on one kind of GPU."""

    tensorrt_version: str | None
    failures: list[str]


class RuntimeVerdict(BaseModel):
    """What an export found for a file with another runtime than the default, on one kind of CPU."""

    version: str | None
    failures: list[str] | None = None
    """Of parity. None where the runtime was no faster, and so was not checked."""


class Variant(BaseModel):
    """One exported file. One that failed parity is on record, but its file is not kept."""

    precision: Precision
    bytes: int
    kept_in_float: list[str] = []
    parity: dict[str, Parity]
    """By split. `val` decides, and for INT8 also covers training and unlabelled photos. `test` is only reported."""
    engines: dict[str, EngineVerdict] = {}
    """By the GPU's name."""
    runtimes: dict[str, RuntimeVerdict] = {}
    """By `speed_key`."""
    images_per_second: dict[str, float] = {}
    """Of the model alone, by `speed_key`."""
    machine: dict[str, Any]
    """Where it was last checked or timed."""

    @property
    def passed(self) -> bool:
        """Whether it passed parity, and so may serve."""
        return not self.parity["val"].failures

    @property
    def undecided(self) -> bool:
        """Whether it lacks a pass only because there were too few images to check it on."""
        return self.parity["val"].images_needed is not None


class Manifest(BaseModel):
    """What `potstill.json` holds."""

    format_version: int = FORMAT_VERSION
    spec: ModelSpec
    architecture: Architecture
    recipe: dict[str, Any]
    """Kept as plain data, so that a model opens whatever becomes of the recipe's schema. Paths are cut to names."""
    data_digest: str
    backbones: list[dict[str, Any]]
    machine: dict[str, Any]
    results: list[dict[str, Any]] = []
    variants: dict[str, Variant] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each file, by its path in the folder."""
    card_sha256: str | None = None
    """Of the card as potstill wrote it. Users may edit the card, so it is not among the files that must match."""

    @property
    def is_imported(self) -> bool:
        """Whether `potstill import` made it. It then has no PyTorch weights, and what it has seen is not known."""
        return IMPORT_KEY in self.recipe

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, values: Any) -> Any:
        """Formats 1 and 2 give the architecture as separate keys."""
        if not isinstance(values, dict) or "architecture" in values:
            return values
        stated = {
            key: values[f"student_{key}"] for key in ("blocks", "pooling", "hidden") if f"student_{key}" in values
        }
        return values | {"architecture": stated | {"size": ModelSpec.model_validate(values.get("spec")).input.size}}


@dataclass(frozen=True)
class Artifact:
    """A model folder and its manifest. Changes made through it take effect together, on `save`."""

    folder: Path
    manifest: Manifest
    remote: str | None = None
    """The URL or registry name of which `folder` is the store's copy."""
    _removed: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Artifact":
        """`model` is the model folder or the run's folder above it, by path or URL, or is `models:/NAME@ALIAS`."""
        folder, remote = local_folder(model, MANIFEST_FILE, (CARD_FILE, SAMPLE_FILE)), remote_name(model)
        if (folder / "model" / MANIFEST_FILE).is_file():
            folder = folder / "model"
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise BadInput(
                f"{remote or folder} is not a potstill model: it has no {MANIFEST_FILE}. Give a run's `model` folder."
            )
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{remote or folder} has format version {values['format_version']}, and this potstill reads up to "
                    f"{FORMAT_VERSION}. Upgrade potstill."
                )
            artifact = cls(folder, Manifest.model_validate(values), remote)
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise BadInput(
                f"{path} is damaged ({first_line(error)}). Copy the model again, or repeat the run."
            ) from error
        artifact._check_spec()
        return artifact

    @property
    def name(self) -> str:
        """Where the model lies, as results give it."""
        return self.remote or str(self.folder)

    @property
    def id(self) -> str:
        """A short name for these weights with these classes and thresholds. Later exports do not change it."""
        return short_id(self.manifest.files[onnx_file("fp32")])

    @property
    def has_network(self) -> bool:
        """Whether PyTorch can build the model again. It cannot for an imported one, or for a user's own module."""
        return any(name.startswith(f"{BACKBONE_FOLDER}/") for name in self.manifest.files)

    def require_network(self, purpose: str) -> None:
        """Raise `BadInput` unless it has one. `purpose` ends the sentence "it cannot ..."."""
        if not self.has_network:
            raise BadInput(
                f"The model in {self.folder} was {'imported' if self.manifest.is_imported else 'a Python object'}, and "
                f"a model folder holds no code, so it cannot {purpose}. Its ONNX files work with every other backend, "
                "and it can teach: give it to --teacher, or in a recipe set `mode: ready`."
            )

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
        """What the model's recipe lets a file of this precision change."""
        from potstill.config import ParityLimits

        return ParityLimits.model_validate(self.manifest.recipe["export"]["parity"][precision])

    def has(self, name: str) -> bool:
        """Whether the model has this file. Anyone may delete the sample photos, and the model works without them."""
        if name == SAMPLE_FILE and not (self.folder / name).exists():
            return name in self.manifest.files and self._pending(name).exists()
        return name in self.manifest.files

    def file(self, name: str) -> Path:
        """The path of a file, after checking that it is the one that was written."""
        path = self.folder / name
        for candidate in (self._pending(name), path):
            if candidate.is_file() and file_sha256(candidate) == self.manifest.files.get(name):
                return candidate
        state = "does not match its recorded hash" if path.is_file() else "is missing"
        raise BadInput(f"{path} {state}, so the model is refused. Copy the model again, or repeat the run.")

    def arrays(self, name: str, first: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """From a file of scores: the array called `first`, and the scores by output."""
        with np.load(self.file(name)) as stored:
            return stored[first], self.scores(name)

    def scores(self, name: str) -> dict[str, np.ndarray]:
        """The scores in a file, by output."""
        with np.load(self.file(name)) as stored:
            names = {f"scores_{at}": output for at, output in enumerate(self.manifest.spec.outputs)}
            return {names[key]: stored[key] for key in stored.files if key in names}

    def write_arrays(self, name: str, scores: dict[str, np.ndarray], **others: Any) -> None:
        """Add a file of scores by output, and of other arrays."""
        outputs = list(self.manifest.spec.outputs)
        numbered: dict[str, Any] = {f"scores_{outputs.index(output)}": values for output, values in scores.items()}
        np.savez_compressed(content := io.BytesIO(), **others, **numbered)
        self.write(name, content.getvalue())

    def write_record(self, name: str, predictions: "Predictions") -> None:
        """Add the record of a variant's scores, to which the gate later holds it."""
        embeddings = self.manifest.spec.embeddings
        scores = {output: values for output, values in predictions.scores.items() if output not in embeddings}
        self.write_arrays(record_file(name), scores, ids=np.array(predictions.ids))

    def recorded_as(self, variant: str, backend: str) -> str:
        """The name under which to look for this variant's scores with this backend."""
        name = on_runtime(variant, backend)
        return name if self.has(self_check_file(name)) else variant

    def write(self, name: str, content: bytes) -> None:
        """Add or replace a file."""
        self.manifest.files[name] = self._write_pending(name, content)
        self._removed.discard(name)

    def remove(self, name: str) -> None:
        """Take a file out of the model, if it has it."""
        self.manifest.files.pop(name, None)
        self._removed.add(name)

    def write_card(self, text: str) -> None:
        """Add or replace the model card."""
        self.manifest.card_sha256 = self._write_pending(CARD_FILE, text.encode("utf-8", "replace"))

    def card_is_unedited(self) -> bool:
        """Whether the card is known to be as potstill wrote it."""
        card = self.folder / CARD_FILE
        return card.is_file() and file_sha256(card) == self.manifest.card_sha256

    def register(self, name: str) -> None:
        """Record the hash of a file that is already in its place."""
        self.manifest.files[name] = file_sha256(self.folder / name)

    def save(self) -> None:
        """Write the manifest, which is the moment at which all changes take effect."""
        self.manifest.format_version = FORMAT_VERSION
        with replacing(self.folder / MANIFEST_FILE) as partial:
            partial.write_text(self.manifest.model_dump_json(indent=1), encoding="utf-8")
        self.settle()
        while self._removed:
            (self.folder / self._removed.pop()).unlink(missing_ok=True)

    def settle(self) -> None:
        """Move the pending files that the manifest names into place, and drop those of a change that never ended."""
        pending = self.folder / _PENDING_FOLDER
        for name, sha256 in {**self.manifest.files, CARD_FILE: self.manifest.card_sha256}.items():
            if (pending / name).is_file() and file_sha256(pending / name) == sha256:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (pending / name).replace(self.folder / name)
        shutil.rmtree(pending, ignore_errors=True)

    def _pending(self, name: str) -> Path:
        return self.folder / _PENDING_FOLDER / name

    def _write_pending(self, name: str, content: bytes) -> str:
        path = self._pending(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return file_sha256(path)

    def _check_spec(self) -> None:
        """The manifest is the one file without a hash, and it gives the outputs their meaning."""
        present = [name for name in map(onnx_file, self.manifest.variants) if (self.folder / name).is_file()]
        if not present or (exported := _exported_spec(self.folder / present[0])) == self.manifest.spec:
            return
        self.file(present[0])
        parts = [name for name, value in self.manifest.spec if getattr(exported, name, None) != value]
        raise BadInput(
            f"{self.folder / MANIFEST_FILE} does not describe {present[0]}: they differ in `spec.{parts[0]}`. Undo the "
            "edit, or copy the model again. To change classes or thresholds, change the data or recipe and run again."
        )


def _exported_spec(path: Path) -> ModelSpec | None:
    """The spec in an ONNX file's metadata. That ends the file, and parsing the whole would double a model's start."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # The key as protobuf writes it: field 1 and its length. Field 2, the value, follows.
            key = b"\n" + bytes([len(METADATA_KEY)]) + METADATA_KEY.encode()
            ending = content[content.find(b'{"', content.rfind(key)) :].decode(errors="replace")
        return ModelSpec.model_validate(json.JSONDecoder().raw_decode(ending)[0])
    except ValueError:
        return None
