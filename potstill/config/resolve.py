"""From a source, a preset and overrides to one validated recipe."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import yaml

from potstill.config.files import parse_yaml, read_yaml, validate
from potstill.config.recipe import Preset, Recipe
from potstill.errors import BadInput, suggest

Overrides = Mapping[str, Any] | Sequence[str]
"""Dotted keys with their values, or `KEY=VALUE` texts as `--set` takes them."""

_PATH_KEYS = ("source", "root", "unlabelled", "pairs", "cost_file", "backbone", "teachers")


def is_recipe(source: Path) -> bool:
    return source.suffix.lower() in (".yaml", ".yml")


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without the options that were left at their defaults, which must not override a recipe."""
    return {key: value for key, value in options.items() if value is not None and value is not False and value != []}


def packaged_settings(name: str) -> dict[str, Any]:
    return parse_yaml(resources.files("potstill").joinpath(f"presets/{name}.yaml").read_text(), name)


def resolve_recipe(
    source: Path, preset: str | None, default_preset: str, options: Mapping[str, Any], overrides: Overrides
) -> Recipe:
    """Later layers win: the preset, the recipe file, the options that are set, the overrides."""
    own = _anchored(read_yaml(source), source.parent) if is_recipe(source) else {"data": {"source": source}}
    changes = as_mapping(overrides)
    preset = str(changes.pop("preset", None) or preset or own.get("preset") or default_preset).lower()
    if preset not in get_args(Preset):
        raise BadInput(f"There is no preset {preset!r}. {suggest(preset, get_args(Preset))}")
    values = _merged(packaged_settings(preset), own) | {"preset": preset}
    for key, value in [*given(options).items(), *changes.items()]:
        _assign(values, key, deepcopy(value))
    return validate(Recipe, _anchored(values, Path.cwd()), str(source) if is_recipe(source) else "recipe")


def recipe_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def as_mapping(overrides: Overrides) -> dict[str, Any]:
    return dict(overrides) if isinstance(overrides, Mapping) else dict(map(_parse_override, overrides))


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"--set {text} has no value. Write KEY=VALUE, as in --set student.epochs=5.")
    return key.strip(), parse_yaml(value, f"--set {key}")


def _merged(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}


def _assign(values: Any, dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for part in parents:
        place = _place(values, part, dotted)
        values = values.setdefault(place, {}) if isinstance(values, dict) else values[place]
    place = _place(values, last, dotted)
    values[place] = _merged(values.get(place) if isinstance(values, dict) else values[place], value)


def _place(values: Any, part: str, dotted: str) -> str | int:
    """An item of a list goes by its name or its position."""
    if isinstance(values, dict):
        return part
    if not isinstance(values, list):
        raise BadInput(f"Cannot set {dotted}: the key before {part!r} holds one value, not further keys.")
    places = {str(at): at for at in range(len(values))}
    places |= {item["name"]: at for at, item in enumerate(values) if isinstance(item, dict) and "name" in item}
    if part not in places:
        raise BadInput(f"Cannot set {dotted}: there is no item {part!r}. {suggest(part, places)}")
    return places[part]


def _anchored(values: Any, base: Path, key: str = "") -> Any:
    """Paths made absolute, so that a resolved recipe runs from any folder."""
    if key in ("words", "search"):
        return values  # Their keys are the user's own, and may look like any setting.
    if isinstance(values, dict):
        return {name: _anchored(value, base, name) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return [_anchored(value, base, key) for value in values]
    if isinstance(values, str | Path) and key in _PATH_KEYS:
        path = base / Path(values).expanduser()
        if key not in ("backbone", "teachers") or (str(values) and path.is_dir()):
            # Only the folder is resolved: a table that is a link keeps its images beside the link.
            return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    return values
