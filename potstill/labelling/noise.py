"""The judges' out-of-fold probabilities, and from them each label's chance of being wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from potstill.labelling.judges import Judge
from potstill.labelling.mixups import Mixup, crossed_names, doubted_by_name, find_mixups
from potstill.progress import progress
from potstill.spec import Head

# People also confuse near classes, which the fit cannot tell from the teachers' own doubt.
_LEAST_NOISE = 0.02
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Verdict:
    """What the judges make of a single-label head."""

    scores: np.ndarray
    """Each image's probability for each class."""
    wrong: np.ndarray
    """Each label's chance of being wrong."""
    mixups: list[Mixup]
    crossed: list[tuple[int, int]]
    """The columns of the pairs of classes whose names seem to be exchanged."""


def predict_tags(head: Head, judges: Sequence[Judge], targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each image's out-of-fold probability for each tag."""
    everything = np.ones(len(targets), bool)
    return expit(np.mean(_learner(head, judges, targets, folds, everything)(everything), axis=0))


def judge_labels(head: Head, judges: Sequence[Judge], targets: np.ndarray, folds: np.ndarray) -> Verdict:
    """Judge each label by probes that saw nothing of its fold, and by the class names if a judge reads text."""
    labels = targets.argmax(axis=1)
    by_names = [judge.zero_shot for judge in judges if judge.zero_shot is not None]
    trusted = np.ones(len(labels), bool)
    learn = _learner(head, judges, targets, folds, trusted)
    learned = learn(trusted)
    mixups, crossed = [], []
    if by_names:
        by_name = np.mean(by_names, axis=0)
        mixups = find_mixups(by_name, np.mean(learned, axis=0), labels)
        crossed = crossed_names(by_name, labels)
    if mixups:
        # The probes have learned the mix-ups, so they start again without them.
        trusted = ~doubted_by_name(mixups, by_name, labels)
        learn = _learner(head, judges, targets, folds, trusted)
        learned = learn(trusted)
    _, wrong = _fit_label_noise([*learned, *by_names], labels, mixups)
    # The last round no longer learns from the labels that the one before took for wrong.
    scores, wrong = _fit_label_noise([*learn(wrong < 0.5), *by_names], labels, mixups)
    return Verdict(scores, wrong, mixups, crossed)


def _learner(
    head: Head, judges: Sequence[Judge], targets: np.ndarray, folds: np.ndarray, sample: np.ndarray
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from the images that may teach to each judge's out-of-fold logits. `sample` tunes the probes."""
    device_targets = torch.from_numpy(targets).to(judges[0].features.device)
    probes = [judge.linear_probe(head, device_targets, folds, sample) for judge in judges]

    def learn(trusted: np.ndarray) -> list[np.ndarray]:
        opinions = []
        with progress(f"Judging the labels of {head.name}", len(judges)) as advance:
            for judge, (probe, penalty) in zip(judges, probes, strict=True):
                opinions.append(probe.out_of_fold(judge.features, device_targets, folds, penalty, trusted))
                advance(1)
        return opinions

    return learn


def _fit_label_noise(
    opinions: Sequence[np.ndarray], labels: np.ndarray, mixups: Sequence[Mixup]
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the opinions' weights together with the share of labels that were swapped for another at random.

    Returns the weighted probabilities, and each label's chance of having been swapped, at random or in a mix-up.
    """
    log_weights = torch.full((len(opinions),), -np.log(len(opinions)), requires_grad=True)
    noise_logit = torch.tensor(-3.0, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_weights, noise_logit], max_iter=50, line_search_fn="strong_wolfe")
    classes = opinions[0].shape[1]
    batch_size = _CELLS_AT_ONCE // classes
    # For each photo that keeps its class's label, how many get another's.
    odds = torch.tensor([mixup.mislabelled / mixup.agreeing for mixup in mixups])
    shown = torch.tensor([mixup.shown for mixup in mixups], dtype=torch.long)
    labelled = torch.tensor([mixup.labelled for mixup in mixups], dtype=torch.long)
    kept_share = 1 / torch.ones(classes).index_add(0, shown, odds)

    def chances(batch: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, and those of seeing each label because it is right and because it was swapped."""
        logits = torch.from_numpy(np.stack([opinion[batch] for opinion in opinions]))
        scores = torch.tensordot(log_weights.exp(), logits, 1).softmax(dim=1)
        given = torch.from_numpy(labels[batch])
        label_scores = scores[np.arange(len(scores)), given]
        mixed_up = (scores[:, shown] * (given[:, None] == labelled)) @ (odds * kept_share[shown])
        noise = noise_logit.sigmoid()
        right = (1 - noise) * label_scores * kept_share[given]
        swapped = noise * (1 - label_scores) / max(1, classes - 1) + (1 - noise) * mixed_up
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
