"""Batches for a control that takes as many steps as its student, from fewer images."""

from typing import override

import numpy as np

from potstill.config import TrainingSettings
from potstill.data.catalog import Catalog
from potstill.training.context import RunContext
from potstill.training.customisation import Transform
from potstill.training.dataset import TrainSet
from potstill.training.features import Embedder

# Far beyond the number of any epoch.
_VIEWS_PER_ROUND = 2**32


class RepeatingSet(TrainSet):
    """Goes round the labelled images until an epoch has `more` further ones, each time with another view."""

    def __init__(
        self,
        labelled: Catalog,
        embedder: Embedder,
        settings: TrainingSettings,
        seed: int,
        context: RunContext,
        *,
        more: int,
        transform: Transform | None = None,
    ) -> None:
        repeated = labelled.take(np.arange(len(labelled) + more) % len(labelled))
        super().__init__(repeated, embedder, settings, seed, context, transform=transform)
        self.images = len(labelled)

    @override
    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return super().view_numbers(rows, epoch) + rows // self.images * _VIEWS_PER_ROUND
