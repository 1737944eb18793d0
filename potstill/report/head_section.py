"""All that a report shows of one head."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.errors import first_few
from potstill.evaluation.calibration import uncalibrated
from potstill.evaluation.curves import confusions
from potstill.evaluation.metrics import Outcomes
from potstill.evaluation.results import DetailedScore
from potstill.predictions import Predictions
from potstill.report import plots
from potstill.report.pages import Thumbnail, short_names
from potstill.report.tables import Table, metric_name, metric_with_interval, percent

_THUMBNAILS = 12
_CONFUSIONS = 10


@dataclass(frozen=True)
class Gallery:
    """Photos of one kind: thumbnails of the first few, and a line for each of all."""

    title: str
    thumbnails: list[Thumbnail]
    lines: list[tuple[str, str]]
    """Each photo's name and caption."""


@dataclass
class HeadSection:
    """The scores, plots, tables and galleries of one head."""

    name: str
    details: dict[str, DetailedScore]
    """The scores by model."""
    plots: dict[str, str] = field(default_factory=dict)
    """Addresses by caption."""
    tables: list[Table] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)

    @property
    def metrics(self) -> Table:
        """A row of all metrics for each model."""
        names = list(self._first["metrics"])
        if "accuracy" in names and all(score["metrics"]["coverage"] == 1 for score in self.details.values()):
            # With exactly one answer per image, these say nothing that the accuracy does not.
            names = [name for name in names if name not in ("precision", "recall", "coverage")]
        if "balanced_accuracy" in names:
            names.remove("macro_recall")  # The same figure.
        rows = [
            [model, *(metric_with_interval(score, name) for name in names)] for model, score in self.details.items()
        ]
        title = f"Scores in %, on {self._first['images']:,} images, with 95% intervals that resample groups"
        return Table(title, ["model", *map(metric_name, names)], rows)

    @property
    def not_evaluated(self) -> list[str]:
        """The classes that have no images."""
        return [name for name, scores in self._first["classes"].items() if not scores["support"]]

    @property
    def by_class(self) -> dict[str, Any]:
        """Each class's images, and each model's precision, recall and F1 for it, as the page's script takes them."""
        # Lists, since JSON objects would reorder classes that are named by numbers.
        classes = [[name, scores["support"]] for name, scores in self._first["classes"].items()]
        by_model = []
        for details in self.details.values():
            rows = [(scores["precision"], scores["recall"], scores["f1"]) for scores in details["classes"].values()]
            by_model.append([{"texts": list(map(percent, row)), "f1": row[-1]} for row in rows])
        return {"classes": classes, "scores": by_model}

    @property
    def _first(self) -> DetailedScore:
        """Any model's scores serve for what all have in common: the images, the classes and the metrics' names."""
        return next(iter(self.details.values()))


def head_section(
    name: str, catalog: Catalog, models: Mapping[str, Predictions], shipped: str, rival: str | None
) -> HeadSection:
    """The section of the head `name`: every model's scores, and the plots and mistakes of the model `shipped`.

    If `rival` names another of the models, a gallery shows where the two disagree.
    """
    catalog = catalog.with_heads([name])
    by_model = {
        model: Outcomes.by_head(predictions, catalog)[name]
        for model, predictions in models.items()
        if name in predictions.scores
    }
    section = HeadSection(name, {model: outcomes.details() for model, outcomes in by_model.items()})
    outcomes = by_model[shipped]
    head = models[shipped].head(name)

    raw = replace(models[shipped], scores={name: uncalibrated(head, models[shipped].scores[name])})
    before = replace(Outcomes.by_head(raw, catalog)[name], decisions=outcomes.decisions)
    section.plots["Reliability"] = plots.reliability({"before calibration": before, "after calibration": outcomes})
    if head.cut or head.multi:
        section.plots["Against the threshold"] = plots.thresholds(outcomes, head.cut)
    if not head.multi:
        counts = confusions(outcomes)
        section.plots["Confusion matrix"] = plots.confusion(counts, outcomes.head.classes)
        section.tables += _commonest_confusions(counts, outcomes)

    photos = catalog.labelled().photos
    model = {"model": outcomes}
    mistakes = (outcomes.decisions != (outcomes.targets == 1)) & (outcomes.targets >= 0)
    unanswered = np.zeros_like(mistakes) if head.multi else mistakes & ~outcomes.decisions.any(axis=1, keepdims=True)
    section.galleries.append(_gallery("Mistakes, the most confident first", mistakes & ~unanswered, model, photos))
    if unanswered.any():
        title = "Photos without an answer, which accuracy counts as wrong"
        section.galleries.append(_gallery(title, unanswered, model, photos))
    if rival in by_model:
        disagreements = outcomes.decisions != by_model[rival].decisions
        sides = model | {rival: by_model[rival]}
        section.galleries.append(_gallery(f"Where model and {rival} disagree", disagreements, sides, photos))
    return section


def _gallery(title: str, differs: np.ndarray, sides: Mapping[str, Outcomes], photos: Photos) -> Gallery:
    """The images with a decision that `differs` marks, from the one of which the side `model` is surest."""
    model = sides["model"]
    # In a multi-label head, leaving a tag out is a decision too.
    confidence = np.where(model.decisions, model.scores, 1 - model.scores if model.head.multi else 0)
    rows = np.flatnonzero(differs.any(axis=1))
    rows = rows[np.argsort(-(differs * confidence)[rows].max(axis=1), kind="stable")].tolist()
    names = short_names(photos.paths)
    captions = {row: _caption(row, differs[row], sides) for row in rows}
    thumbnails = [Thumbnail(photos.paths[row], names[row], captions[row], photos.white) for row in rows[:_THUMBNAILS]]
    return Gallery(title, thumbnails, [(names[row], "; ".join(captions[row])) for row in rows])


def _caption(row: int, differs: np.ndarray, sides: Mapping[str, Outcomes]) -> list[str]:
    """A line for an image's label and one for each side's answer. Of tags, only those that differ are named."""
    head = sides["model"].head
    label = sides["model"].targets[row] == 1

    def names(chosen: np.ndarray) -> str:
        return first_few([head.classes[column] for column in np.flatnonzero(chosen)], 6) or "none"

    if head.multi:
        answers = [f"{name} only: {names(side.decisions[row] & differs)}" for name, side in sides.items()]
        return [f"label only: {names(label & differs)}", *answers]

    def answer(side: Outcomes) -> str:
        likeliest = f"{head.classes[side.scores[row].argmax()]} {side.scores[row].max():.0%}"
        return likeliest if side.decisions[row].any() else f"no answer ({likeliest})"

    return [f"label: {names(label)}", *(f"{name}: {answer(side)}" for name, side in sides.items())]


def _commonest_confusions(counts: np.ndarray, outcomes: Outcomes) -> list[Table]:
    """One table, or none for a model that confuses nothing."""
    wrong = counts - np.diag(np.diag(counts))
    classes = outcomes.head.classes
    support = outcomes.support
    cells = zip(*np.unravel_index(np.argsort(-wrong, None, "stable")[:_CONFUSIONS], wrong.shape), strict=True)
    rows = [
        [classes[true], classes[answer], str(wrong[true, answer]), f"{wrong[true, answer] / support[true]:.0%}"]
        for true, answer in cells
        if wrong[true, answer]
    ]
    return [Table("The commonest confusions", ["label", "answer", "images", "of the label's"], rows)] if rows else []
