"""A finished teacher."""

from dataclasses import dataclass

from potstill.data.photos import Photos
from potstill.models.classifier import Heads
from potstill.predictions import Scores
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.loop import History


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
