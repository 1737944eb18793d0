"""From what the user gave to a recipe that this machine can train."""

from collections.abc import Mapping
from typing import Any

from potstill.config import Recipe
from potstill.config.resolve import Overrides, RecipeSource, likely_recipe, resolve_recipe
from potstill.errors import require_extra


def training_recipe(
    source: RecipeSource, preset: str | None, options: Mapping[str, Any], overrides: Overrides
) -> Recipe:
    """The recipe, with the preset that suits the device that PyTorch can use. Raises if PyTorch is not installed."""
    recipe = likely_recipe(source, preset, options, overrides)
    require_extra("train", "torch", "timm", "transformers", "peft", "pytorch_lightning", "onnxscript", "sentencepiece")
    from potstill.models.devices import choose_device

    if choose_device(recipe.device).type == "cpu":
        return resolve_recipe(source, preset, "fast", options, overrides)
    return recipe
