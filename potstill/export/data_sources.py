"""Finding a finished model's data again. The model itself names no path, since it is meant to be handed over."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from potstill.artifact import Artifact
from potstill.config import DataSettings, HeadSettings, Recipe
from potstill.data.shards import find_shards
from potstill.errors import PotstillError
from potstill.export.privacy import without_paths
from potstill.locations import is_url, locate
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
    for recipe, is_own in _recipes(artifact, store):
        if without_paths(recipe["data"]) == wanted and _exists(recipe["data"]["source"], is_own):
            rules = {name: HeadSettings(**rule) for name, rule in recipe.get("heads", {}).items()}
            return DataSettings.model_validate(recipe["data"] | {"white": artifact.manifest.spec.input.white}), rules
    return None


def _recipes(artifact: Artifact, store: Store) -> Iterator[tuple[dict[str, Any], bool]]:
    """Models of formats 1 and 2 hold their paths. Later ones leave them in the store and in the run's folder.

    Each comes with whether it was surely written on this machine.
    """
    yield artifact.manifest.recipe, False
    with suppress(OSError, ValueError):
        yield json.loads(_note(artifact, store).read_bytes()), True
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        beside = yaml.safe_load((artifact.folder.resolve().parent / RECIPE).read_bytes())
        if isinstance(beside["data"]["source"], str):
            yield beside, False


def _exists(source: str, may_fetch: bool) -> bool:
    """A model that someone hands over must not make this machine ask for a URL."""
    if not (may_fetch if is_url(source) else Path(source).is_absolute()):
        return False
    try:
        location = locate(source)
        return bool(find_shards(location)) or location.exists()
    except PotstillError:
        return False


def _note(artifact: Artifact, store: Store) -> Path:
    return store.root / "sources" / make_key(artifact.id, artifact.manifest.data_digest) / "recipe.json"
