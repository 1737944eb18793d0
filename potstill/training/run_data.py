"""A run's images, once they are read, checked and split."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from potstill.config import HeadSettings, Recipe
from potstill.data.catalog import Catalog
from potstill.data.fingerprints import FINGERPRINT
from potstill.data.photos import Photos
from potstill.data.splits import TEST
from potstill.errors import BadInput, suggest
from potstill.evaluation.balance import headline_metric, is_uneven
from potstill.progress import say
from potstill.spec import Head, name_key
from potstill.training.results import DataSummary, HeadSummary


@dataclass(frozen=True)
class RunData:
    """All images in `catalog`, and the labelled ones of each split."""

    catalog: Catalog
    train: Catalog
    val: Catalog
    test: Catalog
    unlabelled: Photos
    """Images without a label, which the ensemble labels for the student."""
    stages: dict[str, list[Catalog]] = field(default_factory=dict)
    """By teacher, the data of its earlier stages."""
    seen_by_teachers: np.ndarray = field(default_factory=lambda: np.empty(0, FINGERPRINT))
    """The fingerprints of the images that shaped the potstill models among the teachers."""
    selective: tuple[str, ...] = ()
    """The heads that the recipe has answer only where they are sure. Their headline is precision and coverage."""
    labelled_by_teacher: bool = False
    """Whether the labels are the answers of the run's one teacher, which the student is to copy as they are."""

    @property
    def not_for_test(self) -> Catalog:
        """The labelled training and validation images, which are all that a run may choose by."""
        return self.catalog.take(np.flatnonzero(self.catalog.splits != TEST)).labelled()

    @cached_property
    def uneven(self) -> tuple[str, ...]:
        """The heads whose classes are clearly uneven."""
        if self.labelled_by_teacher:
            return ()
        catalog = self.not_for_test
        return tuple(head.name for head in catalog.heads if is_uneven(head, catalog.targets[head.name]))

    @property
    def reported_split(self) -> Literal["test", "val"]:
        """The split on which results are given."""
        return "test" if len(self.test) else "val"

    @property
    def reported(self) -> Catalog:
        """The images of that split."""
        return self.test if len(self.test) else self.val

    def headline_metric(self, head: Head) -> str:
        """The metric by which this head's results are shown, and its models compared."""
        return headline_metric(head, head.name in self.uneven)

    def seen(self) -> np.ndarray:
        """The fingerprints of all images that can shape the model."""
        stages = [stage for of_teacher in self.stages.values() for stage in of_teacher]
        catalogs = [self.catalog.split("train").labelled(), self.val, *stages]
        direct = np.concatenate([*(part.photos.fingerprints for part in catalogs), self.unlabelled.fingerprints])
        return np.concatenate([direct, self.seen_by_teachers[~np.isin(self.seen_by_teachers["id"], direct["id"])]])

    def note(self, text: str) -> None:
        """Tell the user now, and keep it for the summary and the report."""
        self.catalog.notes.append(text)
        say(f"  {text}")

    def head_name(self, name: str, key: str) -> str:
        """The data's own spelling of a head that the recipe names under `key`."""
        names = {name_key(head.name): head.name for head in self.catalog.heads}
        if name_key(name) not in names:
            raise BadInput(f"{key} names {name!r}, which is not one of the heads. {suggest(name, names.values())}")
        return names[name_key(name)]

    def rules(self, recipe: Recipe) -> dict[str, HeadSettings]:
        """The recipe's rules for heads, by the data's spelling of their names."""
        return {self.head_name(name, "heads"): rule for name, rule in recipe.heads.items()}

    def summary(self) -> DataSummary:
        """The numbers of images, the heads and the digest."""
        parts = {"train": self.train, "val": self.val, "test": self.test}
        images = {name: len(part) for name, part in parts.items()} | {"unlabelled": len(self.unlabelled)}
        heads = {head.name: HeadSummary(kind=head.kind, classes=list(head.classes)) for head in self.catalog.heads}
        return DataSummary(images=images, heads=heads, digest=self.catalog.digest())
