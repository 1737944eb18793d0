"""Finding a finished model's data again. The model itself names no path, since it is meant to be handed over."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from potstill.artifact import Artifact
from potstill.config import DataSettings, HeadSettings, Recipe
from potstill.export.privacy import without_paths
from potstill.run_folder import RECIPE
from potstill.store import Store, make_key, replacing


def remember_data(artifact: Artifact, recipe: Recipe, store: Store) -> None:
    """Note on this machine where the model's data lies, for exports of a copy of its folder."""
    note = _note(artifact, store)
    note.parent.mkdir(parents=True, exist_ok=True)
    with replacing(note) as partial:
        partial.write_text(recipe.model_dump_json(include={"data", "heads"}))


def run_data(artifact: Artifact, store: Store) -> tuple[DataSettings, dict[str, HeadSettings]] | None:
    """The data settings and head rules of the run that made the model, or None if its data is not on this machine."""
    if artifact.manifest.is_imported:
        return None
    wanted = without_paths(artifact.manifest.recipe["data"])
    for recipe in _recipes(artifact, store):
        source = Path(recipe["data"]["source"])
        if without_paths(recipe["data"]) == wanted and source.is_absolute() and source.exists():
            rules = {name: HeadSettings(**rule) for name, rule in recipe.get("heads", {}).items()}
            return DataSettings.model_validate(recipe["data"] | {"white": artifact.manifest.spec.input.white}), rules
    return None


def _recipes(artifact: Artifact, store: Store) -> Iterator[dict[str, Any]]:
    """Models of formats 1 and 2 hold their paths. Later ones leave them in the store and in the run's folder."""
    yield artifact.manifest.recipe
    with suppress(OSError, ValueError):
        yield json.loads(_note(artifact, store).read_bytes())
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        beside = yaml.safe_load((artifact.folder.resolve().parent / RECIPE).read_bytes())
        if isinstance(beside["data"]["source"], str):
            yield beside


def _note(artifact: Artifact, store: Store) -> Path:
    return store.root / "sources" / make_key(artifact.id, artifact.manifest.data_digest) / "recipe.json"
