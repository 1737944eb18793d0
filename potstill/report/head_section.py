"""All that a report shows of one head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from potstill.data.catalog import Catalog
from potstill.errors import first_few
from potstill.evaluation.calibration import uncalibrated
from potstill.evaluation.curves import confusions
from potstill.evaluation.metrics import Outcomes
from potstill.evaluation.results import DetailedScore
from potstill.locations import Location
from potstill.predictions import Predictions
from potstill.report import plots
from potstill.report.pages import Thumbnail
from potstill.report.tables import Table, metric_name, metric_with_interval

_THUMBNAILS = 12
_CONFUSIONS = 10


@dataclass
class HeadSection:
    """The scores, plots, tables and galleries of one head."""

    name: str
    details: dict[str, DetailedScore]
    """The scores by model."""
    plots: dict[str, str] = field(default_factory=dict)
    """Addresses by caption."""
    tables: list[Table] = field(default_factory=list)
    galleries: dict[str, list[Thumbnail]] = field(default_factory=dict)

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
            by_model.append([[None if value is None else round(value, 4) for value in row] for row in rows])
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

    paths = catalog.labelled().photos.paths
    white = catalog.photos.white
    mistakes = (outcomes.decisions != (outcomes.targets == 1)) & (outcomes.targets >= 0)
    section.galleries["The most confident mistakes"] = _gallery(mistakes, {"model": outcomes}, paths, white)
    if rival in by_model:
        disagreements = outcomes.decisions != by_model[rival].decisions
        sides = {"model": outcomes, rival: by_model[rival]}
        section.galleries[f"Where model and {rival} disagree"] = _gallery(disagreements, sides, paths, white)
    return section


def _gallery(
    differs: np.ndarray, sides: Mapping[str, Outcomes], paths: Sequence[Location], white: float | None
) -> list[Thumbnail]:
    """The images on which the side `model` is surest of a decision that `differs` marks, by image and class."""
    model = sides["model"]
    # In a multi-label head, leaving a tag out is a decision too.
    confidence = np.where(model.decisions, model.scores, 1 - model.scores if model.head.multi else 0)
    confidence = (differs * confidence).max(axis=1)
    rows = [row for row in np.argsort(-confidence, kind="stable")[:_THUMBNAILS] if confidence[row] > 0]
    return [Thumbnail(paths[row], _caption(row, differs[row], sides), white) for row in rows]


def _caption(row: int, differs: np.ndarray, sides: Mapping[str, Outcomes]) -> list[str]:
    """A line for an image's label and one for each side's answer. Of tags, only those that differ are named."""
    head = sides["model"].head
    label = sides["model"].targets[row] == 1

    def names(chosen: np.ndarray) -> str:
        return first_few([head.classes[column] for column in np.flatnonzero(chosen)], 6) or "none"

    if head.multi:
        answers = [f"{name} only: {names(side.decisions[row] & differs)}" for name, side in sides.items()]
        return [f"label only: {names(label & differs)}", *answers]
    answers = [f"{name}: {names(side.decisions[row])} {side.scores[row].max():.0%}" for name, side in sides.items()]
    return [f"label: {names(label)}", *answers]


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
