"""Labels that the teachers doubt: wrong ones, photos of several things, photos of no class, and faulty tags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
from potstill.training.context import RunContext
from potstill.training.plan import TeacherPlan
from potstill.training.probes import folds_of, labelled_rows

WRONG = "wrong_label"
SEVERAL = "several_classes"
NO_CLASS = "no_class"
MISSING = "missing_tag"
SPURIOUS = "spurious_tag"

# A missed mistake costs more than a second look, so a label is listed well before it is more likely wrong than right.
_WORTH_A_LOOK = 0.15
# People also confuse near classes, which the fit cannot tell from the teachers' own doubt.
_LEAST_NOISE = 0.02
_SHARE_OF_EACH_OF_TWO = 0.35
_DEVIATIONS_OF_AN_OUTLIER = 1.5
_UNLIKELY = 0.2
_SURE = 0.8
# A rare tag is never probable, so each is held to the probability that its other images get.
_SPURIOUS_SHARE_OF_USUAL = 0.1
_LEAST_IMAGES_OF_A_TAG = 5
# With fewer images, the fit that leaves one out knows too little of its class to doubt it.
_LEAST_IMAGES_OF_A_CLASS = 3
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Suspect:
    """One finding about the image in one row of a catalog."""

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
    """The labels of each head that the teachers doubt. A head that cannot be judged gets a note in the catalog."""
    for head in catalog.heads:
        rows = labelled_rows(catalog, head)
        targets = catalog.targets[head.name][rows]
        folds = folds_of(catalog.groups[rows], FOLDS)
        if not folds.any():
            catalog.notes.append(f"The labels of {head.name!r} are all in one group, so nothing can judge them.")
            continue
        judges = make_judges(teachers, head, catalog.photos.take(rows), context)
        scores, wrong = cross_predict(head, judges, targets, folds)
        if head.multi:
            suspects = _doubted_tags(head, scores, targets)
        else:
            suspects = _doubted_labels(head, judges, scores, wrong, targets, folds)
        yield from (replace(suspect, row=int(rows[suspect.row])) for suspect in suspects)


def cross_predict(
    head: Head, judges: Sequence[Judge], targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Out-of-fold probabilities, and each single label's chance of being wrong."""
    device_targets = torch.from_numpy(targets).to(judges[0].features.device)
    wrong = np.zeros(len(targets))
    probes = [judge.linear_probe(head, device_targets, folds) for judge in judges]
    # The second round no longer learns from the labels that the first one took for wrong.
    rounds = 1 if head.multi else 2
    with progress(f"Judging the labels of {head.name}", rounds * len(judges)) as advance:
        for _ in range(rounds):
            opinions = []
            for judge, (probe, penalty) in zip(judges, probes, strict=True):
                opinions.append(probe.out_of_fold(judge.features, device_targets, folds, penalty, wrong < 0.5))
                advance(1)
            if head.multi:
                return expit(np.mean(opinions, axis=0)), wrong
            opinions += [judge.zero_shot for judge in judges if judge.zero_shot is not None]
            scores, wrong = _fit_label_noise(opinions, targets.argmax(axis=1))
    return scores, wrong


def _fit_label_noise(opinions: Sequence[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the opinions' weights together with the share of labels that were swapped for another at random.

    Returns the weighted probabilities, and each label's chance of having been swapped.
    """
    log_weights = torch.full((len(opinions),), -np.log(len(opinions)), requires_grad=True)
    noise_logit = torch.tensor(-3.0, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_weights, noise_logit], max_iter=50, line_search_fn="strong_wolfe")
    classes = opinions[0].shape[1]
    batch_size = _CELLS_AT_ONCE // classes

    def chances(batch: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, and those of seeing each label because it is right and because it was swapped."""
        logits = torch.from_numpy(np.stack([opinion[batch] for opinion in opinions]))
        scores = torch.tensordot(log_weights.exp(), logits, 1).softmax(dim=1)
        label_scores = scores[np.arange(len(scores)), labels[batch]]
        right = (1 - noise_logit.sigmoid()) * label_scores
        swapped = noise_logit.sigmoid() * (1 - label_scores) / max(1, classes - 1)
        return scores, right, swapped

    def closure() -> Tensor:
        optimiser.zero_grad()
        _, right, swapped = chances(slice(batch_size))  # The first rows are a fair draw, and enough for so few numbers.
        # Mild priors keep flawless data from driving the weights up, and the noise down, without end.
        prior = 0.1 * log_weights.square().sum() - torch.nn.functional.logsigmoid(noise_logit) + noise_logit.exp()
        loss = (prior - (right + swapped).log().sum()) / len(right)
        loss.backward()
        return loss.detach()

    optimiser.step(closure)
    scores = np.empty_like(opinions[0])
    wrong = np.empty(len(labels), np.float32)
    with torch.no_grad():
        noise_logit.clamp_(min=logit(_LEAST_NOISE))
        for start in range(0, len(labels), batch_size):
            batch = slice(start, start + batch_size)
            batch_scores, right, swapped = chances(batch)
            scores[batch] = batch_scores.numpy()
            wrong[batch] = (swapped / (right + swapped)).numpy()
    return scores, wrong


def _doubted_labels(
    head: Head, judges: Sequence[Judge], scores: np.ndarray, wrong: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> Iterator[Suspect]:
    """The suspects of a single-label head, by their rows in `targets`."""
    labels = targets.argmax(axis=1)
    trusted = (targets == 1) & (wrong < 0.5)[:, None]
    distance = np.mean([judge.outlier_scores(trusted) for judge in judges], axis=0)
    in_fold = np.stack([(targets[folds == fold] == 1).sum(axis=0) for fold in range(FOLDS)])
    in_other_folds = (in_fold.sum(axis=0) - in_fold)[folds, labels]
    for row in np.flatnonzero(in_other_folds >= _LEAST_IMAGES_OF_A_CLASS).tolist():
        rival_column = int(np.where(targets[row] == 1, -1, scores[row]).argmax())
        label, label_score = head.classes[labels[row]], scores[row, labels[row]]
        rival, rival_score = head.classes[rival_column], scores[row, rival_column]
        if distance[row] >= _DEVIATIONS_OF_AN_OUTLIER and label_score < _UNLIKELY and rival_score < _SURE:
            yield Suspect(row, NO_CLASS, head.name, label, "", float(norm.cdf(distance[row]) * (1 - label_score)))
        elif wrong[row] >= _WORTH_A_LOOK:
            yield Suspect(row, WRONG, head.name, label, rival, float(wrong[row]))
        elif min(label_score, rival_score) >= _SHARE_OF_EACH_OF_TWO:
            yield Suspect(row, SEVERAL, head.name, label, f"{label}|{rival}", float(2 * min(label_score, rival_score)))


def _doubted_tags(head: Head, scores: np.ndarray, targets: np.ndarray) -> Iterator[Suspect]:
    """The suspects of a multi-label head, by their rows in `targets`."""

    def suspect(row: int, kind: str, tag: int, score: float) -> Suspect:
        suggested = targets[row].copy()
        suggested[tag] = 1 - suggested[tag]
        return Suspect(row, kind, head.name, label_text(head, targets[row]), label_text(head, suggested), score)

    for tag, (tag_scores, tag_targets) in enumerate(zip(scores.T, targets.T, strict=True)):
        for row in np.flatnonzero((tag_targets == 0) & (tag_scores >= _SURE)).tolist():
            yield suspect(row, MISSING, tag, float(tag_scores[row]))
        tagged = tag_targets == 1
        if tagged.sum() >= _LEAST_IMAGES_OF_A_TAG:
            share_of_usual = tag_scores / np.median(tag_scores[tagged])
            for row in np.flatnonzero(tagged & (share_of_usual <= _SPURIOUS_SHARE_OF_USUAL)).tolist():
                yield suspect(row, SPURIOUS, tag, float(1 - share_of_usual[row]))
