"""All that a report shows of one head."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from potstill.data.catalog import Catalog
from potstill.errors import some
from potstill.evaluation.calibration import uncalibrated
from potstill.evaluation.curves import confusions
from potstill.evaluation.metrics import Outcomes
from potstill.predictions import Predictions
from potstill.report import plots
from potstill.report.pages import Thumbnail
from potstill.report.tables import Table, metric_name, metric_with_interval

_THUMBNAILS = 12
_CONFUSIONS = 10


@dataclass
class HeadSection:
    name: str
    details: dict[str, dict[str, Any]]
    """By model."""
    plots: dict[str, str] = field(default_factory=dict)
    """Addresses by caption."""
    tables: list[Table] = field(default_factory=list)
    galleries: dict[str, list[Thumbnail]] = field(default_factory=dict)

    @property
    def metrics(self) -> Table:
        first = next(iter(self.details.values()))
        single = "accuracy" in first["metrics"] and all(
            own["metrics"]["coverage"] == 1 for own in self.details.values()
        )
        # With exactly one answer per image, these all equal the accuracy.
        names = [name for name in first["metrics"] if not (single and name in ("precision", "recall", "coverage"))]
        if "balanced_accuracy" in names:
            names.remove("macro_recall")  # The same figure.
        rows = [[model, *(metric_with_interval(own, name) for name in names)] for model, own in self.details.items()]
        title = f"Scores in %, on {first['images']:,} images, with 95% intervals that resample groups"
        return Table(title, ["model", *map(metric_name, names)], rows)

    @property
    def not_evaluated(self) -> list[str]:
        return [name for name, own in next(iter(self.details.values()))["classes"].items() if not own["support"]]

    @property
    def by_class(self) -> dict[str, Any]:
        """For the page's script. Lists, since JSON objects would reorder classes that are named by numbers."""
        classes = next(iter(self.details.values()))["classes"]
        scores = [
            [
                [own[key] and round(own[key], 4) for key in ("precision", "recall", "f1")]
                for own in model["classes"].values()
            ]
            for model in self.details.values()
        ]
        return {"classes": [[name, own["support"]] for name, own in classes.items()], "scores": scores}


def head_section(
    name: str, catalog: Catalog, models: Mapping[str, Predictions], shipped: str, rival: str | None
) -> HeadSection:
    catalog = catalog.with_heads([name])
    outcomes = {model: Outcomes.by_head(own, catalog)[name] for model, own in models.items() if name in own.scores}
    section = HeadSection(name, {model: own.details() for model, own in outcomes.items()})
    own, head, paths = outcomes[shipped], models[shipped].head(name), catalog.labelled().photos.paths
    raw = replace(models[shipped], scores={name: uncalibrated(head, models[shipped].scores[name])})
    before = replace(Outcomes.by_head(raw, catalog)[name], decisions=own.decisions)
    section.plots["Reliability"] = plots.reliability({"before calibration": before, "after calibration": own})
    if head.cut or head.multi:
        section.plots["Against the threshold"] = plots.thresholds(own, head.cut)
    if not head.multi:
        counts = confusions(own)
        section.plots["Confusion matrix"] = plots.confusion(counts, own.head.classes)
        section.tables += _commonest_confusions(counts, own)

    def names(row: np.ndarray) -> str:
        return some([own.head.classes[at] for at in np.flatnonzero(row)], 6) or "none"

    white = catalog.photos.white

    def gallery(differ: np.ndarray, sides: Mapping[str, Outcomes]) -> list[Thumbnail]:
        """Where the shipped model is surest of a class on which it differs."""
        sureness = (differ * np.where(own.decisions, own.scores, 1 - own.scores if head.multi else 0)).max(axis=1)
        rows = [row for row in np.argsort(-sureness, kind="stable")[:_THUMBNAILS] if sureness[row] > 0]

        def line(side: str, outcome: Outcomes, row: int) -> str:
            shown = outcome.decisions[row] & (differ[row] if head.multi else True)
            sure = f" {outcome.scores[row].max():.0%}" if not head.multi else ""
            return f"{side}{' only' * head.multi}: {names(shown)}{sure}"

        def label(row: int) -> str:
            return f"label{' only' * head.multi}: {names((own.targets[row] == 1) & (differ[row] | (not head.multi)))}"

        return [
            Thumbnail(paths[row], [label(row), *(line(*side, row) for side in sides.items())], white) for row in rows
        ]

    mistakes = (own.decisions != (own.targets == 1)) & (own.targets >= 0)
    section.galleries["The most confident mistakes"] = gallery(mistakes, {"model": own})
    if rival in outcomes:
        differ = own.decisions != outcomes[rival].decisions
        section.galleries[f"Where model and {rival} disagree"] = gallery(differ, {"model": own, rival: outcomes[rival]})
    return section


def _commonest_confusions(counts: np.ndarray, outcomes: Outcomes) -> list[Table]:
    wrong, classes, support = counts - np.diag(np.diag(counts)), outcomes.head.classes, outcomes.support
    cells = zip(*np.unravel_index(np.argsort(-wrong, None, "stable")[:_CONFUSIONS], wrong.shape), strict=True)
    rows = [
        [classes[true], classes[answer], str(wrong[true, answer]), f"{wrong[true, answer] / support[true]:.0%}"]
        for true, answer in cells
        if wrong[true, answer]
    ]
    return [Table("The commonest confusions", ["label", "answer", "images", "of the label's"], rows)] if rows else []
