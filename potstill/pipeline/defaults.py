"""The defaults that depend on the data: which heads' classes are balanced, and whether training mirrors photos."""

from potstill.config import AugmentSettings, HeadFitting, Recipe
from potstill.errors import first_few
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.mirroring import named_twins, sided_classes
from potstill.training.run_data import RunData


def with_balance[Fitting: HeadFitting](settings: Fitting, data: RunData, key: str) -> Fitting:
    """The settings without `balance: auto`, and with the data's spelling of their heads. `key` is their place."""
    heads = [data.head_name(name, f"{key}.balance_heads") for name in settings.balance_heads]
    if settings.balance != "auto":
        return settings.model_copy(update={"balance_heads": heads})
    uneven = [name for name in data.uneven if not heads or name in heads]
    return settings.model_copy(update={"balance": "loss" if uneven else None, "balance_heads": uneven})


def with_flip(recipe: Recipe, data: RunData, embedder: Embedder, context: RunContext) -> AugmentSettings:
    """The recipe's augmentation without `flip: auto`. A note says what was chosen, and why."""
    augment, twins = recipe.augment, named_twins(data.catalog.heads)
    if augment.flip != "auto":
        if augment.flip and twins:
            data.note(
                f"The names {first_few(twins, 6)} differ by left and right, yet the recipe mirrors training views. "
                "If a mirrored photo has another label, set augment.flip=false."
            )
        return augment
    if twins:
        flip, finding = False, f"The names {first_few(twins, 6)} differ by left and right"
    elif sided := sided_classes(embedder, data.not_for_test, context):
        flip, finding = False, f"Mirroring a photo seems to change its label ({first_few(sided, 6)})"
    else:
        flip, finding = True, "There is no sign that mirroring a photo changes its label"
    choice = "half of the training views are mirrored" if flip else "no training view is mirrored"
    data.note(f"{finding}, so {choice} (augment.flip={str(flip).lower()}).")
    return augment.model_copy(update={"flip": flip})
