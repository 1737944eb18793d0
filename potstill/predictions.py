"""Per-head scores for a list of images: what every teacher, student and exported file yields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from potstill.spec import UNFAMILIAR_ABOVE, UNFAMILIAR_NAME, Head, name_key, spelled_like

Scores = dict[str, np.ndarray]
"""Head name to an (images, classes) array. Each of a model's other outputs is one more entry."""


def decide(head: Head, scores: np.ndarray) -> np.ndarray:
    """Which classes the model answers with, as booleans shaped like `scores`."""
    if head.multi:
        return scores >= head.threshold
    chosen = np.zeros(scores.shape, bool)
    chosen[np.arange(len(scores)), scores.argmax(axis=1)] = True
    # argmax takes NaN for the largest value, which would turn a broken model's output into an answer.
    return chosen & np.isfinite(scores) & (scores >= head.abstain_below)


def is_unfamiliar(scores: Scores) -> np.ndarray:
    """Per image, whether a model that has the output `unfamiliar` finds it so."""
    return scores[UNFAMILIAR_NAME][:, 0] > UNFAMILIAR_ABOVE


def is_withheld(head: Head, scores: Scores) -> np.ndarray:
    """Per image, whether the head gives no answer because the image is unfamiliar."""
    if head.withhold_unfamiliar and UNFAMILIAR_NAME in scores:
        return is_unfamiliar(scores)
    return np.zeros(len(scores[head.name]), bool)


def answers_of(head: Head, scores: Scores) -> np.ndarray:
    """As `decide`, from all of a model's outputs, and so without the answers that the head withholds."""
    return decide(head, scores[head.name]) & ~is_withheld(head, scores)[:, None]


def applies(head: Head, heads: Sequence[Head], answers: Mapping[str, np.ndarray]) -> np.ndarray:
    """Per image, whether the answers of the heads above this one let it apply. `answers` holds booleans by class."""
    if head.parent is None:
        return np.ones(len(answers[head.name]), bool)
    parent = next(other for other in heads if other.name == head.parent)
    return answers[parent.name][:, parent.columns(head.when)].any(axis=1) & applies(parent, heads, answers)


def join_scores(batches: Iterable[Mapping[str, np.ndarray]]) -> Scores:
    """Concatenate the scores of several batches, head by head."""
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@dataclass(frozen=True)
class Predictions:
    """One model's scores for a list of images, with the heads that say how scores become answers."""

    ids: Sequence[str]
    heads: tuple[Head, ...]
    scores: Scores

    def head(self, name: str) -> Head:
        """The head of this name."""
        return next(head for head in self.heads if head.name == name)

    def decisions(self, name: str) -> np.ndarray:
        """The classes that the named head answers with, as (images, classes) booleans."""
        return answers_of(self.head(name), self.scores)

    def take(self, rows: np.ndarray) -> "Predictions":
        """The predictions for the images at these positions."""
        scores = {name: values[rows] for name, values in self.scores.items()}
        return Predictions([self.ids[row] for row in rows], self.heads, scores)

    def without_withholding(self) -> "Predictions":
        """The predictions with an answer for unfamiliar images too."""
        heads = tuple(head.model_copy(update={"withhold_unfamiliar": False}) for head in self.heads)
        return Predictions(self.ids, heads, self.scores)

    def as_served(self) -> "Predictions":
        """The predictions as `predict` gives them: a dependent head has no answer where its parents rule it out."""
        answers = {head.name: self.decisions(head.name) for head in self.heads}
        scores = dict(self.scores)
        for head in self.heads:
            if head.parent:
                scores[head.name] = np.where(applies(head, self.heads, answers)[:, None], scores[head.name], np.nan)
        return Predictions(self.ids, self.heads, scores)

    def spelled_like(self, heads: Sequence[Head]) -> "Predictions":
        """Respell each head's name as in `heads`, where the two differ only in letter case or spacing."""
        respelled = spelled_like(self.heads, heads)
        names = {before.name: after.name for before, after in zip(self.heads, respelled, strict=True)}
        return Predictions(self.ids, respelled, {names.get(name, name): values for name, values in self.scores.items()})

    def matched(self, wanted: Head) -> tuple[np.ndarray, np.ndarray]:
        """Scores and decisions in the class order of `wanted`, by name. A class that the model lacks gets zero."""
        positions = self.head(wanted.name).positions()
        columns = [positions.get(name_key(name), -1) for name in wanted.classes]

        def reordered(values: np.ndarray) -> np.ndarray:
            with_zero_column = np.pad(values, ((0, 0), (0, 1)))
            return with_zero_column[:, columns]

        return reordered(self.scores[wanted.name]), reordered(self.decisions(wanted.name))
