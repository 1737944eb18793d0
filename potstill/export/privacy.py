"""Keeping a model folder safe to hand over: it holds no photo, and no path of the machine that trained it."""

import json
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from potstill.artifact import BACKBONE_FOLDER, CARD_FILE, EARLIER_CARD_FILE, SAMPLE_FILE, Artifact, Manifest
from potstill.locations import is_url
from potstill.locations.secrets import without_secrets
from potstill.store import replacing

# In a recipe, in a manifest's list of backbones, and in a backbone's own configuration.
_PATH_KEYS = ("source", "root", "unlabelled", "pairs", "cost_file", "backbone", "name", "_name_or_path", "file")
_TAGGER_ROLE = "tags by "


def without_paths(values: Any, found: dict[str, str] | None = None, key: str = "") -> Any:
    """A copy in which each absolute path or URL is cut to its last part. `found` gains each path, with that part."""
    if isinstance(values, dict):
        # Below `words`, the keys are the user's class names.
        return {name: v if name == "words" else without_paths(v, found, name) for name, v in values.items()}
    if isinstance(values, list):
        return [without_paths(value, found, key) for value in values]
    if isinstance(values, str) and key in _PATH_KEYS:
        if is_url(values):
            return PurePosixPath(without_secrets(values).partition("?")[0]).name
        for path in (PurePosixPath(values), PureWindowsPath(values.removeprefix("local-dir:"))):
            if path.is_absolute():
                if found is not None:
                    found[values] = path.name
                return path.name
    return values


def remove_paths(artifact: Artifact) -> dict[str, str]:
    """Cut the paths in the manifest and in the backbone's files. Returns each path with the name that replaces it."""
    manifest, found = artifact.manifest, dict[str, str]()
    # A sweep's ranges may hold any setting, and say nothing of this model.
    manifest.recipe = without_paths({key: v for key, v in manifest.recipe.items() if key != "sweep"}, found)
    manifest.backbones = without_paths(manifest.backbones, found)
    _shorten_roles(manifest)
    for name in [name for name in manifest.files if name.startswith(f"{BACKBONE_FOLDER}/") and name.endswith(".json")]:
        config = json.loads(artifact.file(name).read_bytes())
        if (cleaned := without_paths(config, found)) != config:
            artifact.write(name, json.dumps(cleaned, indent=2).encode())
    return found


def strip(artifact: Artifact) -> None:
    """Remove the photos and paths of an existing model. Its cards change at once, and the rest when it is saved."""
    artifact.remove(SAMPLE_FILE)
    paths = remove_paths(artifact)
    # An unedited card is written anew anyway.
    names = [EARLIER_CARD_FILE] if artifact.card_is_unedited() else [EARLIER_CARD_FILE, CARD_FILE]
    for card in (artifact.folder / name for name in names if (artifact.folder / name).exists()):
        text = card.read_text("utf-8", "surrogateescape")
        for path in sorted(paths, key=len, reverse=True):
            # In Markdown a path may be escaped, and in YAML folded over lines.
            pattern = "".join(r"\s+" if letter == " " else rf"\\?{re.escape(letter)}" for letter in path)
            text = re.sub(pattern, paths[path].replace("\\", r"\\"), text)
        with replacing(card) as partial:
            partial.write_text(text, "utf-8", "surrogateescape")


def _shorten_roles(manifest: Manifest) -> None:
    for backbone in manifest.backbones:
        if backbone["role"].startswith(_TAGGER_ROLE):
            backbone["role"] = _TAGGER_ROLE + backbone["name"]
