"""From what the user typed to a recipe that this machine can train."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potstill.config import Recipe
from potstill.config.resolve import Overrides, resolve_recipe
from potstill.errors import require_extra
from potstill.machine import gpus


def recipe_options(data: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    return {f"data.{key}": value for key, value in data.items()} | {"device": device}


def likely_recipe(source: Path, preset: str | None, options: Mapping[str, Any], overrides: Overrides) -> Recipe:
    """Without the slow imports, so that a mistake is reported at once."""
    return resolve_recipe(
        source, preset, "balanced" if options["device"] != "cpu" and gpus() else "fast", options, overrides
    )


def training_recipe(source: Path, preset: str | None, options: Mapping[str, Any], overrides: Overrides) -> Recipe:
    recipe = likely_recipe(source, preset, options, overrides)
    require_extra("train", "torch", "timm", "transformers", "peft", "pytorch_lightning", "onnxscript", "sentencepiece")
    from potstill.models.devices import choose_device

    if choose_device(recipe.device).type == "cpu":
        return resolve_recipe(source, preset, "fast", options, overrides)
    return recipe
