"""A finished teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.models.classifier import Heads
from potstill.predictions import Scores
from potstill.spec import Head
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.loop import History
from potstill.training.probes import enough_rows


@dataclass(frozen=True)
class Teacher:
    """A backbone that no longer changes, and heads on its features."""

    key: str
    """Stands for its backbone and heads."""
    embedder: Embedder
    """The backbone. `embedder.load()` gives it as an `nn.Module`."""
    heads: Heads
    """From its features to logits by head."""
    out_of_fold: Scores
    """Logits of the heads on the untuned backbone. Empty for a finished classifier, which may have seen the images."""
    tuned: bool
    """Whether training changed the backbone."""
    history: History | None = None
    """The validation loss by epoch, if it was tuned by epochs."""
    repeats: tuple["Teacher", ...] = ()
    """With a recipe's `seeds`, the same teacher tuned with each further seed."""
    sampled_images: int | None = None
    """If it has learned from only the first of the training images, their number."""

    @property
    def name(self) -> str:
        """Its name in the recipe."""
        return self.embedder.name

    def of_repeat(self, repeat: int) -> "Teacher":
        """The teacher of the nth seed, counted from 0. One that is not tuned is the same for all."""
        return self.repeats[repeat - 1] if repeat and self.repeats else self

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        """Its logits by head for whole photos."""
        return self.embedder.logits(self.heads, photos, context)

    def out_of_fold_logits(self, train: Catalog, rows: np.ndarray, context: RunContext) -> Scores:
        """Its logits for these rows of its training images, out of fold wherever it has such."""
        logits = self.logits(train.photos.take(rows), context)
        for head in train.heads:
            if head.name in self.out_of_fold:
                _, here, there = np.intersect1d(rows, out_of_fold_rows([self], train, head), return_indices=True)
                logits[head.name][here] = self.out_of_fold[head.name][there]
        return logits


def out_of_fold_rows(teachers: Sequence[Teacher], train: Catalog, head: Head) -> np.ndarray:
    """The training rows for which all of these teachers that know the head have out-of-fold logits."""
    counts = [len(teacher.out_of_fold[head.name]) for teacher in teachers if head.name in teacher.out_of_fold]
    return enough_rows(train, head)[: min(counts)]
