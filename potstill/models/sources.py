"""Where a backbone comes from: a name on the hub, or a folder. Only safetensors weights and JSON are ever read."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar, override

import timm
from huggingface_hub import snapshot_download
from huggingface_hub.repocard import metadata_load
from safetensors.torch import load_file

from potstill.artifact import BACKBONE_FOLDER, WEIGHTS_FILE, Artifact, is_model_folder
from potstill.errors import BadInput, first_line
from potstill.models.backbones import Backbone, build_backbone, is_timm
from potstill.spec import Architecture, InputSpec
from potstill.store import file_sha256, make_key

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CONFIG_FILES = ("config.json", *PROCESSOR_FILES)
PREPROCESSING_VERSION = 1
"""Part of the store key. Raise it when a backbone would get other input from the same files."""
PYTHON_PREFIX = "python:"
"""In a recipe, this starts the `backbone` of a network that was passed as a Python object."""

_WANTED_FILES = [*CONFIG_FILES, "model*.safetensors*", "README.md"]
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.*", "spiece.model", "special_tokens_map.json")


@dataclass(frozen=True)
class Source(ABC):
    """A backbone's code and weights, and what a model card says of them."""

    name: str
    licence: str
    weights_sha256: dict[str, str]

    is_user_code: ClassVar[bool] = False
    """Whether the backbone is a user's Python object. What is trained from one is never taken from the store."""

    @abstractmethod
    def key_of(self, backbone: Backbone) -> str:
        """A store key that changes whenever this backbone, which the source has built, would compute something else."""

    @property
    @abstractmethod
    def config_files(self) -> list[Path]:
        """The files from which the backbone can be built again without its weights."""

    @abstractmethod
    def backbone(self, architecture: Architecture, keep_classifier: bool = False) -> Backbone:
        """A new copy. With `keep_classifier` it gives its own logits in place of features."""


@dataclass(frozen=True)
class FolderSource(Source):
    """A timm or transformers model on disk."""

    folder: Path
    trained_on: InputSpec | None = None
    """For the backbone of a finished model: its preprocessing. The folder then holds no weights."""

    @property
    def key(self) -> str:
        """Stands for the folder's weights and configuration."""
        return make_key(self.weights_sha256, [path.read_text() for path in self.config_files], PREPROCESSING_VERSION)

    @property
    def text_key(self) -> str:
        """Stands for those and for the tokenizer."""
        files = sorted({path for pattern in _TOKENIZER_FILES for path in self.folder.glob(pattern)})
        return make_key(self.key, [file_sha256(path) for path in files])

    @override
    def key_of(self, backbone: Backbone) -> str:
        return self.key

    @property
    @override
    def config_files(self) -> list[Path]:
        return [self.folder / name for name in CONFIG_FILES if (self.folder / name).exists()]

    @override
    def backbone(self, architecture: Architecture, keep_classifier: bool = False) -> Backbone:
        return build_backbone(self.folder, architecture, trained_on=self.trained_on, keep_classifier=keep_classifier)


@dataclass(frozen=True, kw_only=True)
class FinishedSource(FolderSource):
    """The backbone of a model that potstill trained, with the weights that it ended with."""

    artifact: Artifact

    @classmethod
    def of(cls, name: str) -> "FinishedSource":
        """The backbone of the model in this folder."""
        artifact = Artifact.open(name)
        artifact.require_network("be trained further")
        weights = {WEIGHTS_FILE: artifact.manifest.files[WEIGHTS_FILE]}
        folder, trained_on = config_folder(artifact), artifact.manifest.spec.input
        return cls(name, licences_of(artifact), weights, folder, trained_on, artifact=artifact)

    @override
    def backbone(self, architecture: Architecture, keep_classifier: bool = False) -> Backbone:
        trained = self.artifact.manifest.architecture.of_backbone
        if keep_classifier:
            raise BadInput(f"{self.name} is a potstill model. Name a timm or transformers classifier in its place.")
        if architecture.of_backbone.model_copy(update={"size": architecture.size or trained.size}) != trained:
            raise BadInput(
                f"{self.name} was trained with `size: {trained.size}`, `blocks: {trained.blocks or 'null'}` and "
                f"`pooling: {trained.pooling}`, and its weights fit only those. Use the same values."
            )
        backbone, prefix = super().backbone(trained), "backbone."
        state = load_file(self.artifact.file(WEIGHTS_FILE))
        backbone.load_state_dict({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
        return backbone


def config_folder(artifact: Artifact) -> Path:
    """Where a finished model keeps its backbone's configuration, after checking those files."""
    configs = [artifact.file(name) for name in artifact.manifest.files if name.startswith(f"{BACKBONE_FOLDER}/")]
    return configs[0].parent


def licences_of(artifact: Artifact) -> str:
    """Those of all that a finished model was made from."""
    return ", ".join(sorted({name for part in artifact.manifest.backbones for name in part["licence"].split(", ")}))


def fetch(name: str, tokenizer: bool = False) -> FolderSource:
    """The model in the folder `name`, or the one of that name on the hub, which is downloaded once."""
    if is_model_folder(name) and not tokenizer:
        return FinishedSource.of(name)
    if name.startswith(PYTHON_PREFIX):
        raise BadInput(
            f"The backbone {name!r} stands for a network that was passed from Python. Run that script again, "
            "or name a timm or Hugging Face model in its place."
        )
    folder = Path(name) if Path(name).is_dir() else _download(name, tokenizer)
    if tokenizer and not (folder / _TOKENIZER_FILES[0]).exists():
        raise BadInput(f"The backbone {name!r} has no tokenizer. Save it into the same folder.")
    if not _is_whole(folder):
        raise BadInput(
            f"The backbone {name!r} needs config.json and model.safetensors. Pickled weights can run code, so they are "
            "never opened: save the model again with save_pretrained() or timm.models.save_for_hf()."
        )
    try:
        licence = json.loads((folder / "config.json").read_text()).get("pretrained_cfg", {}).get("license")
    except (ValueError, AttributeError) as error:
        raise BadInput(f"{folder / 'config.json'} is not a model's config ({error}). Save the model again.") from error
    with suppress(OSError, ValueError):
        licence = (metadata_load(folder / "README.md") or {}).get("license", licence)
    weights = {path.name: _sha256(path, path.stat().st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))}
    return FolderSource(name, str(licence or "not stated"), weights, folder)


@cache
def _sha256(path: Path, _changed: int) -> str:
    return file_sha256(path)


def _is_whole(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    parts = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return all((folder / name).exists() for name in ("config.json", *parts))


def _download(name: str, tokenizer: bool) -> Path:
    wanted = [*_WANTED_FILES, *(_TOKENIZER_FILES if tokenizer else ())]
    repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in repository:
        try:
            repository = timm.get_pretrained_cfg(name, allow_unregistered=False).hf_hub_id.removesuffix("/")
        except (RuntimeError, AttributeError) as error:
            raise BadInput(
                f"The backbone {name!r} is neither a folder nor a pretrained timm model. Give a name from "
                "timm.list_pretrained(), or a Hugging Face repository such as facebook/dinov2-small."
            ) from error
        repository = f"timm/{name}" if repository == "timm" else repository
    # A copy on disk wins: runs then work offline, and a new upload cannot change a teacher unnoticed.
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, allow_patterns=wanted, local_files_only=True))
        has_processor = is_timm(folder) or any((folder / file).exists() for file in PROCESSOR_FILES)
        if _is_whole(folder) and has_processor and (not tokenizer or (folder / _TOKENIZER_FILES[0]).exists()):
            return folder
    try:
        return Path(snapshot_download(repository, allow_patterns=wanted))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise BadInput(
            f"The backbone {name!r} is not a folder and cannot be fetched from Hugging Face ({first_line(error)}). "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error
