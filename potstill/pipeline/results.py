"""The rows of the result table. Teachers, ensemble, student and exported files are all scored the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from potstill.evaluation.balance import headline_metric
from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.pipeline.plan import Plan
from potstill.predictions import Predictions
from potstill.spec import Head
from potstill.student.training import Student
from potstill.teachers.ensemble import Ensemble, Teacher
from potstill.teachers.selection import choose_ensemble
from potstill.training.features import Embedder
from potstill.training.loop import History
from potstill.training.throughput import forward_throughput

Result = dict[str, Any]

ENSEMBLE = "ensemble"


@dataclass
class Scoreboard:
    """Each model comes once per seed. The first is reported, and all of them give the spread."""

    plan: Plan
    rows: list[Result] = field(default_factory=list)
    predictions: dict[str, Predictions] = field(default_factory=dict)
    _rates: dict[str, float] = field(default_factory=dict)

    def add(
        self,
        role: str,
        name: str,
        by_seed: Sequence[Predictions],
        size: int,
        speed: float | None,
        note: str,
        history: History | None = None,
    ) -> None:
        split, catalog = self.plan.data.reported
        outcomes = [Outcomes.by_head(predictions, catalog) for predictions in by_seed]
        heads = {head: own.headline(self._metric(own.head)) for head, own in outcomes[0].items()}
        for head, score in heads.items() if len(by_seed) > 1 else ():
            values = [own[head].counted(score["metric"]) for own in outcomes]
            score["seeds"] = {"values": values, "mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1))}
        row = {"name": name, "role": role, "split": split, "images": len(catalog), "heads": heads}
        row |= {"bytes": size, "images_per_second": speed, "note": note, "history": history and vars(history)}
        self.rows.append(row | {"model_labelled": int(catalog.model_labelled.sum())})
        self.predictions[name] = by_seed[0]

    def add_teacher(self, by_seed: Sequence[Teacher], mode: str) -> None:
        first, note = by_seed[0], f"{mode.replace('_', '-')}, PyTorch on {self.plan.context.device}"
        predictions, embedder = [self._answers(teacher) for teacher in by_seed], first.embedder
        self.add(
            "teacher", f"teacher {first.name}", predictions, embedder.bytes, self._rate(embedder), note, first.history
        )

    def add_ensemble(self, by_seed: Sequence[Ensemble]) -> None:
        members = [t for t in by_seed[0].teachers if any(t.name in own for own in by_seed[0].factors.values())]
        embedders = {teacher.embedder.key: teacher.embedder for teacher in members}.values()
        size, speed = sum(own.bytes for own in embedders), 1 / sum(1 / self._rate(own) for own in embedders)
        note = " + ".join(teacher.name for teacher in members)
        self.add(ENSEMBLE, ENSEMBLE, [self._answers(ensemble) for ensemble in by_seed], size, speed, note)

    def add_student(self, role: str, name: str, by_seed: Sequence[Student], speed: float | None, note: str) -> None:
        first, context = by_seed[0], self.plan.context
        if speed is None:
            speed, note = self._rate(first.plan.embedder), f"PyTorch on {context.device}, {note}"
        predictions = [student.predict(self.plan.data.reported[1].photos, context) for student in by_seed]
        self.add(role, name, predictions, first.plan.embedder.bytes, speed, note, first.history)

    def gaps(self, better: Predictions, worse: Predictions) -> dict[str, dict[str, float]]:
        """Per head, how much of the headline metric the second loses against the first, with the paired interval."""
        first, second = (Outcomes.by_head(own, self.plan.data.reported[1]) for own in (better, worse))
        return {name: vars(first[name].drop_to(own, self._metric(own.head))) for name, own in second.items()}

    def contributions(self, ensemble: Ensemble) -> dict[str, dict[str, dict[str, float]]]:
        """By teacher and head, what the ensemble loses when it is chosen again without that teacher."""
        data, found = self.plan.data, {}
        for teacher in ensemble.teachers:
            others = [other for other in ensemble.teachers if other is not teacher]
            smaller = choose_ensemble(others, data.train, data.val, self.plan.context)[0]
            if smaller.factors:
                found[teacher.name] = self.gaps(self.predictions[ENSEMBLE], self._answers(smaller))
        return found

    def _metric(self, head: Head) -> str:
        return headline_metric(head, head.name in self.plan.context.uneven)

    def _answers(self, model: Teacher | Ensemble) -> Predictions:
        """On the reported split, with temperatures and thresholds from validation data."""
        val, photos, context = self.plan.data.val, self.plan.data.reported[1].photos, self.plan.context
        val_logits = model.logits(val.photos, context)
        heads = calibrate([head for head in val.heads if head.name in val_logits], val_logits, val.targets)
        return predictions_from(photos.ids, heads, model.logits(photos, context))

    def _rate(self, embedder: Embedder) -> float:
        if embedder.key not in self._rates:
            self._rates[embedder.key] = forward_throughput(embedder, self.plan.data.val.photos, self.plan.context)
        return self._rates[embedder.key]
