"""Scoring the teachers, the ensemble and the students on the reported split, and against each other."""

from collections.abc import Sequence
from contextlib import suppress

from potstill.errors import CannotMeasure
from potstill.evaluation.calibration import calibrate, predictions_from, with_rule
from potstill.evaluation.metrics import Outcomes
from potstill.evaluation.results import Gap
from potstill.models.devices import using_torch
from potstill.predictions import Predictions
from potstill.student.distill import Student
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.from_file import FileEmbedder
from potstill.teachers.selection import choose_ensemble
from potstill.teachers.teacher import Teacher
from potstill.training.loop import History
from potstill.training.plan import Plan
from potstill.training.results import ResultRow, Role
from potstill.training.scoring import result_row
from potstill.training.trained import TrainedModel

ENSEMBLE, STUDENT, CONTROL = "ensemble", "student", "control"


@using_torch()
def score_models(plan: Plan, ensemble: Ensemble, student: Student | None = None) -> list[ResultRow]:
    """Score and time each teacher, the ensemble, and the student with its control, as a run's table does.

    The scores are of the test images, or of the validation images if there are none. To choose between your own
    ideas, use `student.model.val_score` instead, so that the test images stay a fair test.
    """
    scoreboard = Scoreboard(plan)
    scoreboard.add_teachers(ensemble.teachers)
    scoreboard.add_ensemble(ensemble)
    if student:
        scoreboard.add_student(student)
    return scoreboard.rows


class Scoreboard:
    """The rows of a run's table, and each row's predictions."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rows: list[ResultRow] = []
        self.predictions: dict[str, Predictions] = {}

    def add_teachers(self, teachers: Sequence[Teacher]) -> None:
        """A row for each teacher."""
        by_name = {settings.name: settings for settings in self.plan.recipe.teachers}
        for teacher in teachers:
            mode = by_name[teacher.name].mode.replace("_", "-")
            if by_name[teacher.name].tuned and not teacher.tuned:
                mode += ", tuning did not help" if teacher.history else ", tuning was not needed"
            is_file = isinstance(teacher.embedder, FileEmbedder)
            runtime = "ONNX Runtime" if is_file else f"PyTorch on {self.plan.context.device}"
            self._add(
                "teacher",
                f"teacher {teacher.name}",
                [self._predict(of_seed) for of_seed in (teacher, *teacher.repeats)],
                size=teacher.embedder.bytes,
                speed=self.plan.throughput(teacher.embedder),
                note=f"{mode}, {runtime}",
                history=teacher.history,
            )

    def add_ensemble(self, ensemble: Ensemble) -> None:
        """A row for the ensemble, which costs as much as its members' backbones together."""
        embedders = {teacher.embedder.key: teacher.embedder for teacher in ensemble.members}.values()
        self._add(
            "ensemble",
            ENSEMBLE,
            [self._predict(of_seed) for of_seed in (ensemble, *ensemble.repeats)],
            size=sum(embedder.bytes for embedder in embedders),
            speed=1 / sum(1 / self.plan.throughput(embedder) for embedder in embedders),
            note=" + ".join(teacher.name for teacher in ensemble.members),
        )

    def add_student(self, student: Student) -> None:
        """A row for the distilled student, for the control, and for the refitted model."""
        is_refitted = self.plan.recipe.student.refit
        shipped = "refit" if is_refitted else CONTROL if student.is_control else STUDENT
        rows: list[tuple[Role, Sequence[TrainedModel], str]] = [
            ("student", student.distilled, "distilled"),
            ("control", student.control, "labels alone"),
            ("refit", [student.model] if is_refitted else [], "with the validation images"),
        ]
        for role, by_seed, how in rows:
            if by_seed:
                is_untuned = not by_seed[0].history.best_epoch and role != "refit"
                notes = [how, "backbone not tuned"] if is_untuned else [how]
                self._add_trained(role, by_seed, [*notes, "shipped"] if role == shipped else notes)

    def lost_to_ensemble(self, predictions: Predictions) -> dict[str, Gap]:
        """Per head, how much of the headline metric these predictions lose against the ensemble's."""
        return self.gaps(self.predictions[ENSEMBLE], predictions)

    def gaps(self, first: Predictions, second: Predictions) -> dict[str, Gap]:
        """Per head of the second predictions, how far their headline metric is below that of the first."""
        higher, gaps = Outcomes.by_head(first, self.plan.data.reported), {}
        for name, outcomes in Outcomes.by_head(second, self.plan.data.reported).items():
            drop = higher[name].drop_to(outcomes, self.plan.data.headline_metric(outcomes.head))
            gaps[name] = Gap(value=drop.value, low=drop.low, high=drop.high)
        return gaps

    def lost_without_teacher(self, ensemble: Ensemble) -> dict[str, dict[str, Gap]]:
        """By teacher and head, what the ensemble loses when it is chosen again without that teacher."""
        data, losses = self.plan.data, {}
        for teacher in ensemble.teachers:
            others = [other for other in ensemble.teachers if other is not teacher]
            smaller = choose_ensemble(others, data.train, data.val, self.plan.context)
            if smaller.factors:
                losses[teacher.name] = self.lost_to_ensemble(self._predict(smaller))
        return losses

    def _add(
        self,
        role: Role,
        name: str,
        by_seed: Sequence[Predictions],
        *,
        size: int,
        speed: float | None,
        note: str,
        history: History | None = None,
    ) -> None:
        self.rows.append(
            result_row(self.plan.data, role, name, by_seed, size=size, speed=speed, note=note, history=history)
        )
        self.predictions[name] = by_seed[0]

    def _add_trained(self, role: Role, by_seed: Sequence[TrainedModel], notes: list[str]) -> None:
        first, context = by_seed[0], self.plan.context
        speed, note = self.plan.throughput(first.plan.embedder), ", ".join([f"PyTorch on {context.device}", *notes])
        # The refitted model keeps its first fit's thresholds.
        models = by_seed if role == "refit" else [self._with_rules(model) for model in by_seed]
        predictions = [model.predict(self.plan.data.reported.photos, context) for model in models]
        history = first.history if first.history.val_loss else None
        self._add(role, role, predictions, size=first.plan.embedder.bytes, speed=speed, note=note, history=history)

    def _with_rules(self, model: TrainedModel) -> TrainedModel:
        """A precision that is out of reach stops the run only for the model that ships."""
        with suppress(CannotMeasure):
            return model.with_rules(self.plan.recipe.heads, self.plan.student_val, self.plan.context)
        return model

    def _predict(self, model: Teacher | Ensemble) -> Predictions:
        """On the reported split, with temperatures and thresholds from validation data, as for the student."""
        val, photos, context = self.plan.data.val, self.plan.data.reported.photos, self.plan.context
        val_logits = model.logits(val.photos, context)
        heads = calibrate([head for head in val.heads if head.name in val_logits], val_logits, val.targets)
        val_scores = predictions_from(val.photos.ids, heads, val_logits).scores
        ruled = list(heads)
        for at, head in enumerate(heads):
            with suppress(CannotMeasure):
                rule = self.plan.recipe.heads.get(head.name)
                ruled[at] = with_rule(head, rule, val_scores[head.name], val.targets[head.name])
        return predictions_from(photos.ids, ruled, model.logits(photos, context))
