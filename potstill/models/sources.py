"""Finding a backbone's files, by name or in a folder. Only safetensors weights and JSON are ever read."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import timm
from huggingface_hub import snapshot_download
from huggingface_hub.repocard import metadata_load

from potstill.errors import BadInput
from potstill.store import file_sha256, make_key

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CONFIG_FILES = ("config.json", *PROCESSOR_FILES)
PREPROCESSING_VERSION = 1
"""Part of the store key. Raise it when a backbone would get other input from the same files."""
_WANTED_FILES = [*CONFIG_FILES, "model*.safetensors*", "README.md"]
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.*", "spiece.model", "special_tokens_map.json")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    licence: str
    weights_sha256: dict[str, str]

    @property
    def key(self) -> str:
        configs = [(self.folder / name).read_text() for name in CONFIG_FILES if (self.folder / name).exists()]
        return make_key(self.weights_sha256, configs, PREPROCESSING_VERSION)


def fetch(name: str, tokenizer: bool = False) -> Source:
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
    return Source(name, folder, str(licence or "not stated"), weights)


def is_timm(folder: Path) -> bool:
    return "architecture" in json.loads((folder / "config.json").read_text())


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
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise BadInput(
            f"The backbone {name!r} is not a folder and cannot be fetched from Hugging Face ({cause}). "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error
