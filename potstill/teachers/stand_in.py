"""Sparing the costly teachers the student's photos that are plain without them.

A ridge regression guesses their features from the cheap teachers'. Where the ensemble is sure of its answer with that
guess, the guess stands. For the other photos the costly teachers run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.evaluation.agreement import estimated_drop
from potstill.predictions import Scores
from potstill.spec import Head
from potstill.store import Rows, make_key
from potstill.teachers.teacher import Teacher
from potstill.training.augmentation import WHOLE_PHOTO
from potstill.training.context import RunContext
from potstill.training.features import FEATURE_BATCH, Embedder
from potstill.training.plan import Plan
from potstill.training.probes import folds_of
from potstill.training.ridge import LinearMap

_LEAST_IMAGES, _MOST_IMAGES = 200, 4096
# What the ensemble's answers for unlabelled photos may lose. A student is seldom this close to them.
_ALLOWED_DROP = 0.005
_SHARES = np.arange(1, 10) / 10

LogitsFrom = Callable[[Sequence[np.ndarray]], Scores]


@dataclass(frozen=True)
class _Guess:
    """The ensemble as far as its cheap members can tell."""

    embedders: Sequence[Embedder]
    maps: dict[str, LinearMap]
    """By the key of each costly embedder, from the cheap ones' joined features to its own."""
    logits_from: LogitsFrom
    heads: Sequence[Head]

    def features(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> list[np.ndarray]:
        cheap = {e.key: e.features(photos, context, view)[:] for e in self.embedders if e.key not in self.maps}
        joined = np.hstack(list(cheap.values()))
        return [cheap[e.key] if e.key in cheap else self.maps[e.key](joined) for e in self.embedders]

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        return self.logits_from(self.features(photos, context))

    def doubts(self, logits: Scores) -> np.ndarray:
        """Per photo, about how many of its answers the runner-up could take."""
        by_head = []
        for head in self.heads:
            if head.multi:
                by_head.append(expit(-np.abs(logits[head.name])).sum(axis=1))
            else:
                second, first = np.sort(softmax(logits[head.name], axis=1), axis=1)[:, -2:].T
                by_head.append((1 - first + second) / 2)
        return np.sum(by_head, axis=0)


@dataclass(frozen=True)
class StandIn:
    """Answers for the costly teachers about those `unseen` photos whose doubt is below `least_doubt`."""

    key: str
    guess: _Guess
    least_doubt: float
    unseen: frozenset[str]
    """The unlabelled photos, and the training images that a costly teacher has not learned from."""

    def features(self, embedder: Embedder, photos: Photos, context: RunContext, view: int) -> Rows:
        """The embedder's features of this view of each photo, guessed where that is enough."""
        if embedder.key not in self.guess.maps:
            return embedder.features(photos, context, view)
        position = [other.key for other in self.guess.embedders].index(embedder.key)

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            for start in range(0, len(missing), FEATURE_BATCH):
                part = photos.take(missing[start : start + FEATURE_BATCH])
                features = self.guess.features(part, context, view)[position]
                if len(asked := self.asked_rows(part, context)):
                    features[asked] = embedder.features(part.take(asked), context, view)[:]
                yield features

        key = make_key(self.key, embedder.key, photos.decoding, view, None if view == WHOLE_PHOTO else context.augment)
        return context.store.rows("features", key, photos.ids, compute, f"{embedder.name} where it is needed")

    def asked_rows(self, photos: Photos, context: RunContext) -> np.ndarray:
        """The positions of the photos for which the costly teachers run."""
        is_doubtful = self.guess.doubts(self.guess.logits(photos, context)) >= self.least_doubt
        return np.flatnonzero(is_doubtful | [image not in self.unseen for image in photos.ids])


def fit_stand_in(
    plan: Plan, members: Sequence[Teacher], embedders: Sequence[Embedder], logits_from: LogitsFrom
) -> StandIn | None:
    """The stand-in for an ensemble's `on_demand` members, or None if it would spare them nothing.

    How much doubt is too much is settled on labelled photos, for which all teachers have run anyway.
    """
    on_demand = {settings.name for settings in plan.recipe.teachers if settings.on_demand}
    cheap = {teacher.embedder.key for teacher in members if teacher.name not in on_demand}
    train, context = plan.data.train, plan.context
    seen_by_all = min(teacher.sampled_images or len(train) for teacher in members)
    unseen = frozenset(plan.data.unlabelled.ids + train.photos.ids[seen_by_all:])
    known = plan.student_val.followed_by(plan.student_train)
    known = known.take(np.flatnonzero([image not in unseen for image in known.photos.ids])[:_MOST_IMAGES])
    if not unseen or len(cheap) in (0, len(embedders)) or len(known) < _LEAST_IMAGES:
        return None
    features = {embedder.key: embedder.features(known.photos, context)[:] for embedder in embedders}
    joined = np.hstack([values for key, values in features.items() if key in cheap])

    def fitted(rows: np.ndarray) -> _Guess:
        maps = {key: LinearMap.fit(joined[rows], values[rows]) for key, values in features.items() if key not in cheap}
        return _Guess(embedders, maps, logits_from, known.heads)

    # The ensemble is surer of its own training images than of new ones, so validation images are tried first.
    tried = (np.arange(len(known)) < min(len(plan.student_val), len(known) // 2)) | (folds_of(known.groups, 8) == 0)
    guess, held_out = fitted(~tried), known.take(np.flatnonzero(tried))
    real = logits_from([values[tried] for values in features.values()])
    least_doubt = context.distributed.broadcast(lambda: _least_doubt(guess, real, held_out, context))
    if least_doubt is None:
        return None
    weights = [layer.round(3).tolist() for layer in logits_from([v[:1] for v in features.values()]).values()]
    key = make_key(list(features), sorted(cheap), known.digest(), weights, least_doubt, context.precision)
    return StandIn(key, fitted(np.arange(len(known))), least_doubt, unseen)


def _least_doubt(guess: _Guess, real: Scores, held_out: Catalog, context: RunContext) -> float | None:
    """The highest bar of doubt at which the answers lose no more than is allowed."""
    guessed = guess.logits(held_out.photos, context)
    doubts, chosen = guess.doubts(guessed), None
    for bar in np.quantile(doubts, _SHARES).round(4):
        logits = {name: np.where(doubts[:, None] >= bar, real[name], guessed[name]) for name in real}
        if estimated_drop(held_out.heads, real, logits, held_out.targets, context.uneven).value > _ALLOWED_DROP:
            break
        chosen = float(bar)
    return chosen
