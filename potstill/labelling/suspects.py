"""Labels that the teachers doubt: wrong ones, photos of several things, photos of no class, and faulty tags."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import norm

from potstill.data.catalog import Catalog
from potstill.data.labels import label_text
from potstill.labelling.findings import MISSING, NO_CLASS, SEVERAL, SPURIOUS, WRONG, Suspect
from potstill.labelling.judges import FOLDS, Judge, make_judges
from potstill.labelling.noise import Verdict, judge_labels, predict_tags
from potstill.labelling.review import likeliest
from potstill.spec import Head
from potstill.training.context import RunContext
from potstill.training.plan import TeacherPlan
from potstill.training.probes import folds_of, labelled_rows

# A missed mistake costs more than a second look, so a label is listed well before it is more likely wrong than right.
_WORTH_A_LOOK = 0.15
_SHARE_OF_EACH_OF_TWO = 0.35
_DEVIATIONS_OF_AN_OUTLIER = 1.5
_UNLIKELY = 0.2
_SURE = 0.8
# A rare tag is never probable, so each is held to the probability that its other images get.
_SPURIOUS_SHARE_OF_USUAL = 0.1
_LEAST_IMAGES_OF_A_TAG = 5
# With fewer images, the fit that leaves one out knows too little of its class to doubt it.
_LEAST_IMAGES_OF_A_CLASS = 3


def find_suspects(catalog: Catalog, teachers: Sequence[TeacherPlan], context: RunContext) -> Iterator[Suspect]:
    """The labels of each head that the teachers doubt. What concerns a whole head becomes a note in the catalog."""
    for head in catalog.heads:
        rows = labelled_rows(catalog, head)
        targets = catalog.targets[head.name][rows]
        folds = folds_of(catalog.groups[rows], FOLDS)
        if not folds.any():
            catalog.notes.append(
                f"The labels of {head.name!r} are all in one group, so they cannot be checked against other groups."
            )
            continue
        judges = make_judges(teachers, head, catalog.photos.take(rows), context)
        if head.multi:
            suspects = _doubted_tags(head, predict_tags(head, judges, targets, folds), targets)
        else:
            verdict = judge_labels(head, judges, targets, folds)
            catalog.notes.extend(_mixup_notes(head, verdict))
            suspects = _doubted_labels(head, judges, verdict, targets, folds)
        yield from (replace(suspect, row=int(rows[suspect.row])) for suspect in suspects)


def _mixup_notes(head: Head, verdict: Verdict) -> Iterator[str]:
    """A sentence for each pair of classes that the labels confuse wholesale."""
    by_pair = defaultdict(list)
    for mixup in verdict.mixups:
        shown, labelled = head.classes[mixup.shown], head.classes[mixup.labelled]
        share = f"about {mixup.rate:.0%} of the photos that look like {shown!r} are labelled {labelled!r}"
        by_pair[tuple(sorted((shown, labelled)))].append(share)
    for (first, second), shares in by_pair.items():
        yield f"The labels of {head.name!r} often confuse {first!r} and {second!r}: {', and '.join(shares)}."
    for columns in verdict.crossed:
        first, second = (head.classes[column] for column in columns)
        yield (
            f"The labels of {head.name!r} seem to have {first!r} and {second!r} swapped: nearly all photos that look "
            "like one of them are labelled as the other. Check whether the two names have been exchanged."
        )


def _doubted_labels(
    head: Head, judges: Sequence[Judge], verdict: Verdict, targets: np.ndarray, folds: np.ndarray
) -> Iterator[Suspect]:
    """The suspects of a single-label head, by their rows in `targets`."""
    scores, wrong = verdict.scores, verdict.wrong
    mixed_up = {(mixup.shown, mixup.labelled) for mixup in verdict.mixups}
    labels = targets.argmax(axis=1)
    trusted = (targets == 1) & (wrong < 0.5)[:, None]
    distance = np.mean([judge.outlier_scores(trusted) for judge in judges], axis=0)
    in_fold = np.stack([(targets[folds == fold] == 1).sum(axis=0) for fold in range(FOLDS)])
    in_other_folds = (in_fold.sum(axis=0) - in_fold)[folds, labels]
    for row in np.flatnonzero(in_other_folds >= _LEAST_IMAGES_OF_A_CLASS).tolist():
        rival_column = int(np.where(targets[row] == 1, -1, scores[row]).argmax())
        label, label_score = head.classes[labels[row]], scores[row, labels[row]]
        rival, rival_score = head.classes[rival_column], scores[row, rival_column]
        detail = ""
        if distance[row] >= _DEVIATIONS_OF_AN_OUTLIER and label_score < _UNLIKELY and rival_score < _SURE:
            kind, suggestion, score = NO_CLASS, "", norm.cdf(distance[row]) * (1 - label_score)
        elif wrong[row] >= _WORTH_A_LOOK:
            kind, suggestion, score = WRONG, rival, wrong[row]
            if (rival_column, labels[row]) in mixed_up:
                detail = f"many photos of {rival} are labelled {label}"
        elif min(label_score, rival_score) >= _SHARE_OF_EACH_OF_TWO:
            kind, suggestion, score = SEVERAL, f"{label}|{rival}", 2 * min(label_score, rival_score)
        else:
            continue
        yield Suspect(row, kind, head.name, label, suggestion, float(score), detail, likeliest=likeliest(scores[row]))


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
