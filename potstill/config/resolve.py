"""From a source, a preset and overrides to one validated recipe."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic_core import to_jsonable_python

from potstill.config.effects import Layer, Location, Provenance, without_idle_settings
from potstill.config.files import parse_yaml, read_yaml, validate
from potstill.config.models import TeacherSettings
from potstill.config.recipe import Preset, Recipe
from potstill.errors import BadInput, suggest
from potstill.locations import Location as Place
from potstill.locations import as_text, is_url, locate
from potstill.machine import gpus

Overrides = Mapping[str, Any] | Sequence[str]
"""Dotted keys with their values, or `KEY=VALUE` texts as `--set` takes them."""

RecipeSource = str | os.PathLike[str] | Recipe | Mapping[str, Any]
"""The path or URL of labelled images, or a recipe: a YAML file, a `Recipe`, or a dict of its keys."""

_PATH_KEYS = ("source", "root", "unlabelled", "pairs", "cost_file", "backbone", "teachers")
# The keys that the resolved recipes of all releases have in common.
_RESOLVED_KEYS = {"preset", "seed", "device", "data", "augment", "teachers", "student", "export"}
_RESOLVED_TEACHER_KEYS = {
    *("name", "backbone", "size", "blocks", "mode", "lora_rank", "lora_blocks"),
    *("epochs", "batch_size", "learning_rate", "weight_decay", "update_batch_norm"),
}


def source_path(source: RecipeSource) -> Place | None:
    """The file or folder, or None for a recipe that is a Python object."""
    if isinstance(source, Recipe | Mapping):
        return None
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"The source must be a path, a Recipe or a dict, and is a {type(source).__name__}.")
    return locate(source)


def is_recipe(source: Place) -> bool:
    """Whether a path names a recipe, and not data."""
    return source.suffix.lower() in (".yaml", ".yml")


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without the options that were left at their defaults, which must not override a recipe."""
    return {key: value for key, value in options.items() if value is not None and value is not False and value != []}


def packaged_settings(name: str) -> dict[str, Any]:
    """The keys of a file in `potstill/presets`."""
    return parse_yaml(resources.files("potstill").joinpath(f"presets/{name}.yaml").read_text(), name)


def resolve_recipe(
    source: RecipeSource, preset: str | None, default_preset: str, options: Mapping[str, Any], overrides: Overrides
) -> Recipe:
    """Later layers win: the preset, the recipe file, the options that are set, the overrides."""
    written, origin = _written(source)
    changes = as_mapping(overrides)
    preset = str(changes.pop("preset", None) or preset or written.get("preset") or default_preset).lower()
    if preset not in get_args(Preset):
        raise BadInput(f"There is no preset {preset!r}. {suggest(preset, get_args(Preset))}")
    values = _merged(packaged_settings(preset), written) | {"preset": preset}
    assigned, file_is_resolved = [(Layer.FILE, leaf) for leaf in _leaves(written)], _is_resolved(written)
    for key, value in [*given(options).items(), *changes.items()]:
        location = _assign(values, key, deepcopy(value))
        assigned += [(Layer.OVERRIDES, leaf) for leaf in _leaves(value, location)]
    recipe = validate(Recipe, _anchored(values, Path.cwd()), origin)
    return without_idle_settings(recipe, Provenance(assigned, _searched(recipe), file_is_resolved), origin)


def likely_recipe(source: RecipeSource, preset: str | None, options: Mapping[str, Any], overrides: Overrides) -> Recipe:
    """The recipe, with the preset for a GPU if the machine has one. PyTorch is not asked, so this answers at once."""
    usual_preset = "balanced" if options["device"] != "cpu" and gpus() else "fast"
    return resolve_recipe(source, preset, usual_preset, options, overrides)


def recipe_options(data: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    """A call's data keys and device, as dotted recipe keys."""
    return {f"data.{key}": value for key, value in data.items()} | {"device": device}


def recipe_yaml(recipe: Recipe) -> str:
    """The recipe with all its keys, as a run writes it."""
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def as_mapping(overrides: Overrides) -> dict[str, Any]:
    """The overrides by key, with each `KEY=VALUE` text parsed."""
    return dict(overrides) if isinstance(overrides, Mapping) else dict(map(_parse_override, overrides))


def _written(source: RecipeSource) -> tuple[dict[str, Any], str]:
    """The keys that the source sets, and what to call it in a message."""
    if isinstance(source, Recipe):
        return to_jsonable_python(source.model_dump()), "recipe"
    path = source_path(source)
    if path is None:
        return _anchored(source, Path.cwd()), "recipe"
    if is_recipe(path):
        if not isinstance(path, Path):
            raise BadInput(
                f"{path} is a recipe, and those must be local files. Copy the recipe to this machine. Its data can "
                "stay where it is."
            )
        return _anchored(read_yaml(path), path.parent), str(path)
    return {"data": {"source": as_text(path)}}, "recipe"


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"--set {text} has no value. Write KEY=VALUE, as in --set student.epochs=5.")
    return key.strip(), parse_yaml(value, f"--set {key}")


def _merged(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}


def _assign(values: dict[str, Any], dotted: str, value: Any) -> Location:
    """Set a dotted key, and return where that is."""
    *parents, last = dotted.split(".")
    section: Any = values
    location: Location = ()
    for part in parents:
        location = (*location, _place(section, location, part, dotted))
        section = section.setdefault(part, {}) if isinstance(section, dict) else section[location[-1]]
    place = _place(section, location, last, dotted)
    section[place] = _merged(section.get(place) if isinstance(section, dict) else section[place], value)
    return (*location, place)


def _place(values: Any, location: Location, part: str, dotted: str) -> str | int:
    """An item of a list goes by its position, and a teacher also by its name."""
    if isinstance(values, dict):
        return part
    if not isinstance(values, list):
        raise BadInput(f"Cannot set {dotted}: the key before {part!r} holds one value, not further keys.")
    places, names = {str(at): at for at in range(len(values))}, {}
    if location == ("teachers",):
        values[:] = [{"backbone": item} if isinstance(item, str) else item for item in values]
        names = {_teacher_name(item): at for at, item in enumerate(values) if isinstance(item, dict)}
    if part in names:
        # A default name would otherwise change with the backbone, and the next key would not find its teacher.
        values[names[part]]["name"] = part
        return names[part]
    if part not in places:
        raise BadInput(f"Cannot set {dotted}: there is no item {part!r}. {suggest(part, places | names)}")
    return places[part]


def _teacher_name(teacher: Mapping[str, Any]) -> str:
    unnamed = {"backbone": str(teacher.get("backbone") or "teacher")}
    return str(teacher.get("name") or TeacherSettings.model_validate(unnamed).name)


def _leaves(value: Any, location: Location = ()) -> list[Location]:
    """The settings that `value` replaces when it is merged in at `location`. A list is replaced whole."""
    if not isinstance(value, dict):
        return [location]
    return [leaf for key, inner in value.items() for leaf in _leaves(inner, (*location, key))]


def _searched(recipe: Recipe) -> list[Location]:
    locations = []
    for key in recipe.sweep.search:
        with suppress(BadInput):  # A run ignores the search, and a sweep reports a wrong key itself.
            locations.append(_assign(recipe.model_dump(), key, None))
    return locations


def _is_resolved(written: Mapping[str, Any]) -> bool:
    """Whether a file spells out all keys, as the recipes do that runs and sweeps write."""
    teachers = written.get("teachers")
    if not (written.keys() >= _RESOLVED_KEYS and isinstance(teachers, list)):
        return False
    return all(isinstance(teacher, dict) and teacher.keys() >= _RESOLVED_TEACHER_KEYS for teacher in teachers)


def _anchored(values: Any, base: Path, key: str = "") -> Any:
    """Paths made absolute, so that a resolved recipe runs from any folder."""
    if key in ("words", "search"):
        return values  # Their keys are the user's own, and may look like any setting.
    if isinstance(values, Mapping):
        return {name: _anchored(value, base, name) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return [_anchored(value, base, key) for value in values]
    if isinstance(values, str | Path) and key in _PATH_KEYS and not is_url(str(values)):
        path = base / Path(values).expanduser()
        if key not in ("backbone", "teachers") or (str(values) and path.is_dir()):
            # Only the folder is resolved: a table that is a link keeps its images beside the link.
            return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    return values
