"""A run's images: read, checked and split."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from potstill.config import HeadSettings, Recipe
from potstill.data.catalog import Catalog, check_trainable, unlabelled_photos
from potstill.data.joining import joined_catalog, stage_catalog
from potstill.data.photos import Photos
from potstill.errors import BadInput, suggest
from potstill.progress import say
from potstill.spec import name_key
from potstill.store import Store


@dataclass(frozen=True)
class Data:
    catalog: Catalog
    train: Catalog
    """The training images that have a label."""
    val: Catalog
    test: Catalog
    extra: Photos
    """Images for the student that have none."""
    stages: dict[str, list[Catalog]] = field(default_factory=dict)
    """By teacher, the data of its earlier stages."""

    @property
    def reported(self) -> tuple[str, Catalog]:
        return ("test", self.test) if len(self.test) else ("val", self.val)

    def seen(self) -> np.ndarray:
        """The fingerprints of all images that can shape the model."""
        parts = [self.catalog.split("train").labelled(), self.val, *(s for own in self.stages.values() for s in own)]
        return np.concatenate([*(part.photos.fingerprints for part in parts), self.extra.fingerprints])

    def head_name(self, name: str, key: str) -> str:
        """The data's own spelling of a head that the recipe names under `key`."""
        names = {name_key(head.name): head.name for head in self.catalog.heads}
        if name_key(name) not in names:
            raise BadInput(f"{key} names {name!r}, which is no head. {suggest(name, names.values())}")
        return names[name_key(name)]

    def rules(self, recipe: Recipe) -> dict[str, HeadSettings]:
        return {self.head_name(name, "heads"): rule for name, rule in recipe.heads.items()}

    def summary(self) -> dict[str, Any]:
        counts = {"train": len(self.train), "val": len(self.val), "test": len(self.test), "unlabelled": len(self.extra)}
        heads = {head.name: {"kind": head.kind, "classes": list(head.classes)} for head in self.catalog.heads}
        return {"images": counts, "heads": heads, "digest": self.catalog.digest()}


def read_data(recipe: Recipe, store: Store) -> Data:
    catalog = joined_catalog(recipe.data, recipe.heads, store)
    check_trainable(catalog, recipe.data.source)
    all_train = catalog.split("train")
    train = all_train.labelled()
    extra = all_train.photos.take(np.flatnonzero(~np.isin(all_train.photos.ids, train.photos.ids)))
    if recipe.data.unlabelled:
        extra += unlabelled_photos(recipe.data.unlabelled, catalog, store)
    stages = {t.name: [stage_catalog(stage.data, catalog, store) for stage in t.stages] for t in recipe.teachers}
    data = Data(catalog, train, catalog.split("val").labelled(), catalog.split("test").labelled(), extra, stages)
    heads = "; ".join(f"{head.name} ({head.kind}-label, {len(head.classes)} classes)" for head in catalog.heads)
    counts = ", ".join(f"{count:,} {split}" for split, count in data.summary()["images"].items())
    say(f"Data: {counts}. Heads: {heads}.")
    for note in catalog.notes:
        say(f"  {note}")
    return data
