"""Models that lie elsewhere: at a URL, in an archive or in MLflow's registry. They are used through a local copy."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from potstill.errors import BadInput
from potstill.locations.finding import locate
from potstill.locations.registry import PREFIX, registered_copy
from potstill.locations.virtual import VirtualPath
from potstill.store import Store, file_sha256, make_key


def remote_name(model: str | os.PathLike[str]) -> str | None:
    """How to show a model that lies elsewhere, without credentials. None for a path on this machine."""
    if os.fspath(model).startswith(PREFIX):
        return os.fspath(model)
    location = locate(model)
    return str(location) if isinstance(location, VirtualPath) else None


def local_folder(model: str | os.PathLike[str], manifest_name: str, optional: Collection[str]) -> Path:
    """A model's folder on this machine. One that lies elsewhere is fetched unless the store has it.

    The copy has the manifest and the files that it lists. Those that are `optional` need not be listed, or be there.
    """
    if os.fspath(model).startswith(PREFIX):
        return registered_copy(os.fspath(model))
    location = locate(model)
    return location if isinstance(location, Path) else _folder_copy(location, manifest_name, optional)


def local_onnx_file(model: str | os.PathLike[str]) -> Path | None:
    """The lone ONNX file that `model` names, on this machine. None if it names a model folder."""
    file = locate(model)
    if os.fspath(model).startswith(PREFIX) or file.suffix.lower() != ".onnx" or file.is_dir():
        return None
    if isinstance(file, Path):
        return file
    content, name = file.local_copy(None), "model.onnx"

    def copy(folder: Path) -> None:
        shutil.copyfile(content, folder / name)

    return Store.shared_or_temporary().entry("copies", make_key(name, file_sha256(content)), copy) / name


def _folder_copy(place: VirtualPath, manifest_name: str, optional: Collection[str]) -> Path:
    """The manifest names every file with its hash, so the folder needs no listing, and an unchanged one no fetching."""
    remote = next((folder for folder in (place, place / "model") if (folder / manifest_name).is_file()), None)
    if remote is None:
        raise BadInput(f"{place} is not a potstill model: it has no {manifest_name}. Give a run's `model` folder.")
    manifest = (remote / manifest_name).read_bytes()
    hashes = _listed_files(manifest, remote / manifest_name)

    def fetch(folder: Path) -> None:
        (folder / manifest_name).write_bytes(manifest)
        for name in dict.fromkeys((*hashes, *optional)):
            if name in optional and not (remote / name).is_file():
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile((remote / name).local_copy(None), folder / name)
            if name in hashes and file_sha256(folder / name) != hashes[name]:
                raise BadInput(f"{remote / name} does not match its recorded hash. Upload the model again.")

    return Store.shared_or_temporary().entry("copies", make_key(manifest_name, manifest.hex()), fetch)


def _listed_files(manifest: bytes, place: VirtualPath) -> dict[str, str]:
    damaged = BadInput(f"{place} is damaged. Upload the model again.")
    try:
        hashes = dict(json.loads(manifest)["files"])
        paths = [PurePosixPath(name) for name in hashes]
    except (ValueError, LookupError, TypeError):
        raise damaged from None
    # A name must not lead out of the copy's folder, on Windows either.
    if any(path.is_absolute() or ".." in path.parts or {"\\", ":"} & set(str(path)) for path in paths):
        raise damaged
    return hashes
