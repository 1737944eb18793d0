"""Labels that the teachers doubt: wrong ones, photos of several things, photos of no class, and faulty tags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, logit
from scipy.stats import norm
from torch import Tensor

from potstill.data.catalog import Catalog
from potstill.data.labels import label_text
from potstill.labelling.judges import FOLDS, Judge, make_judges
from potstill.progress import progress
from potstill.spec import Head
from potstill.teachers.planning import TeacherPlan
from potstill.training.features import RunContext
from potstill.training.probes import folds_of, labelled_rows

WRONG, SEVERAL, NO_CLASS, MISSING, SPURIOUS = (
    "wrong_label",
    "several_classes",
    "no_class",
    "missing_tag",
    "spurious_tag",
)

# A missed mistake costs more than a second look, so a label is listed well before it is more likely wrong than right.
_WORTH_A_LOOK = 0.15
# People also confuse near classes, which the fit cannot tell from the teachers' own doubt.
_LEAST_NOISE = 0.02
_SHARE_OF_EACH_OF_TWO = 0.35
_DEVIATIONS_OF_AN_OUTLIER = 1.5
_UNLIKELY, _SURE = 0.2, 0.8
# A rare tag is never probable, so each is held to the probability that its other images get.
_SPURIOUS_SHARE_OF_USUAL, _LEAST_IMAGES_OF_A_TAG = 0.1, 5
# With fewer images, the fit that leaves one out knows too little of its class to doubt it.
_LEAST_IMAGES_OF_A_CLASS = 3
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Suspect:
    row: int
    kind: str
    head: str
    label: str
    suggestion: str
    score: float
    """From 0 to 1. It ranks the suspects of one kind."""
    detail: str = ""
    related: int | None = None
    """The row of the image that this one copies."""


def find_suspects(catalog: Catalog, teachers: Sequence[TeacherPlan], context: RunContext) -> Iterator[Suspect]:
    for head in catalog.heads:
        rows = labelled_rows(catalog, head)
        targets, folds = catalog.targets[head.name][rows], folds_of(catalog.groups[rows], FOLDS)
        if not folds.any():
            catalog.notes.append(f"The labels of {head.name!r} are all in one group, so nothing can judge them.")
            continue
        judges = make_judges(teachers, head, catalog.photos.take(rows), context)
        scores, wrong = cross_predict(head, judges, targets, folds)
        found = _tags(head, scores, targets) if head.multi else _labels(head, judges, scores, wrong, targets, folds)
        yield from (Suspect(int(rows[own[0]]), own[1], head.name, *own[2:]) for own in found)


def cross_predict(
    head: Head, judges: Sequence[Judge], targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Out-of-fold probabilities, and each single label's chance of being wrong."""
    wanted, wrong = torch.from_numpy(targets).to(judges[0].features.device), np.zeros(len(targets))
    regressions = [judge.regression(head, wanted, folds) for judge in judges]
    # The second round no longer learns from the labels that the first one took for wrong.
    rounds = 1 if head.multi else 2
    with progress(f"Judging the labels of {head.name}", rounds * len(judges)) as advance:
        for _ in range(rounds):
            opinions = []
            for judge, (regression, penalty) in zip(judges, regressions, strict=True):
                opinions.append(regression.out_of_fold(judge.features, wanted, folds, penalty, wrong < 0.5))
                advance(1)
            if head.multi:
                return expit(np.mean(opinions, axis=0)), wrong
            opinions += [judge.zero_shot for judge in judges if judge.zero_shot is not None]
            scores, wrong = _through_noise(opinions, targets.argmax(axis=1))
    return scores, wrong


def _through_noise(opinions: Sequence[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the opinions' weights together with the share of labels that were swapped for another at random."""
    log_weights = torch.full((len(opinions),), -np.log(len(opinions)), requires_grad=True)
    noise, others = torch.tensor(-3.0, requires_grad=True), opinions[0].shape[1] - 1
    optimiser = torch.optim.LBFGS([log_weights, noise], max_iter=50, line_search_fn="strong_wolfe")
    rows = _CELLS_AT_ONCE // (others + 1)

    def chances(start: int) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, and those of seeing each label because it is right and because it was swapped."""
        logits = torch.from_numpy(np.stack([own[start : start + rows] for own in opinions]))
        scores = torch.tensordot(log_weights.exp(), logits, 1).softmax(dim=1)
        own = scores[np.arange(len(scores)), labels[start : start + rows]]
        return scores, (1 - noise.sigmoid()) * own, noise.sigmoid() * (1 - own) / max(1, others)

    def closure() -> Tensor:
        optimiser.zero_grad()
        _, right, swapped = chances(0)  # The first rows are a fair draw, and enough for so few numbers.
        # Mild priors keep flawless data from driving the weights up, and the noise down, without end.
        prior = 0.1 * log_weights.square().sum() - torch.nn.functional.logsigmoid(noise) + noise.exp()
        loss = (prior - (right + swapped).log().sum()) / len(right)
        loss.backward()
        return loss.detach()

    optimiser.step(closure)
    with torch.no_grad():
        noise.clamp_(min=logit(_LEAST_NOISE))
        scores, wrong = np.empty_like(opinions[0]), np.empty(len(labels), np.float32)
        for start in range(0, len(labels), rows):
            own, right, swapped = chances(start)
            scores[start : start + rows], wrong[start : start + rows] = (
                own.numpy(),
                (swapped / (right + swapped)).numpy(),
            )
        return scores, wrong


Finding = tuple[int, str, str, str, float]


def _labels(
    head: Head, judges: Sequence[Judge], scores: np.ndarray, wrong: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> Iterator[Finding]:
    labels, trusted = targets.argmax(axis=1), (targets == 1) & (wrong < 0.5)[:, None]
    distance = np.mean([judge.strangeness(trusted) for judge in judges], axis=0)
    in_fold = np.stack([(targets[folds == fold] == 1).sum(axis=0) for fold in range(FOLDS)])
    known = (in_fold.sum(axis=0) - in_fold)[folds, labels] >= _LEAST_IMAGES_OF_A_CLASS
    for at in np.flatnonzero(known).tolist():
        own, rival = scores[at, labels[at]], int(np.where(targets[at] == 1, -1, scores[at]).argmax())
        label, other, doubted = head.classes[labels[at]], head.classes[rival], wrong[at] >= _WORTH_A_LOOK
        if distance[at] >= _DEVIATIONS_OF_AN_OUTLIER and own < _UNLIKELY and scores[at, rival] < _SURE:
            yield at, NO_CLASS, label, "", float(norm.cdf(distance[at]) * (1 - own))
        elif doubted:
            yield at, WRONG, label, other, float(wrong[at])
        elif min(own, scores[at, rival]) >= _SHARE_OF_EACH_OF_TWO:
            yield at, SEVERAL, label, f"{label}|{other}", float(2 * min(own, scores[at, rival]))


def _tags(head: Head, scores: np.ndarray, targets: np.ndarray) -> Iterator[Finding]:
    def names(row: np.ndarray, turned: int | None = None) -> str:
        return label_text(head, np.where(np.arange(len(row)) == turned, 1 - row, row))

    for tag, (own, wanted) in enumerate(zip(scores.T, targets.T, strict=True)):
        for at in np.flatnonzero((wanted == 0) & (own >= _SURE)).tolist():
            yield at, MISSING, names(targets[at]), names(targets[at], tag), float(own[at])
        if (wanted == 1).sum() >= _LEAST_IMAGES_OF_A_TAG:
            share = own / np.median(own[wanted == 1])
            for at in np.flatnonzero((wanted == 1) & (share <= _SPURIOUS_SHARE_OF_USUAL)).tolist():
                yield at, SPURIOUS, names(targets[at]), names(targets[at], tag), float(1 - share[at])
