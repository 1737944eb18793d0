"""The student stage: finalists, the control, further seeds, and the model that ships."""

from contextlib import suppress
from typing import Any

from potstill.errors import CannotMeasure
from potstill.pipeline.fitting import train_finalists
from potstill.pipeline.results import ENSEMBLE, Scoreboard
from potstill.student.training import Student, train_control, train_student
from potstill.teachers.ensemble import Ensemble


def student_stage(board: Scoreboard, ensembles: list[Ensemble], summary: dict[str, Any]) -> tuple[Student, Student]:
    """The best distilled student, and the one that ships: that student or its control, refitted if asked for."""
    plan = board.plan
    (train, val), context, recipe = plan.lessons, plan.context, plan.recipe
    students, best = train_finalists(plan, ensembles[0])
    control = train_control(best.plan, train, val, recipe.seed, context)
    control_wins = context.distributed.broadcast(lambda: control is not None and control.val_score > best.val_score)
    shipped = control if control and control_wins else best
    if control_wins:
        plan.data.note("The control, trained on labels alone, beat the student on validation data, so it ships.")

    def again(model: Student, repeat: int, refit: Student | None = None) -> Student:
        if model is control:
            return train_student(model.plan, None, train.labelled(), None, val, recipe.seed + repeat, context, refit)
        return train_student(
            model.plan, ensembles[repeat], train, plan.data.extra, val, recipe.seed + repeat, context, refit
        )

    def ruled(model: Student) -> Student:
        """A precision that is out of reach stops the run only for the model that ships."""
        with suppress(CannotMeasure):
            return model.with_rules(recipe.heads, val, context)
        return model

    def by_seed(model: Student) -> list[Student]:
        repeats = range(1, recipe.seeds) if model is best or model is control else ()
        return [ruled(own) for own in (model, *(again(model, at) for at in repeats))]

    def ships(model: Student) -> str:
        return ", shipped" * (model is shipped and not recipe.student.refit)

    speeds = [finalist.speed.images_per_second if finalist.speed else None for finalist in plan.students]
    for student, speed in zip(students, speeds, strict=True):
        name, note = "student", "distilled"
        if speed:
            faster = (other for other, theirs in zip(students, speeds, strict=True) if theirs and theirs > speed)
            on_frontier = all(other.val_score < student.val_score for other in faster)
            name, note = f"student {student.plan.title}", "distilled, as ONNX" + ", on the frontier" * on_frontier
        board.add_student("student", name, by_seed(student), speed, note + ships(student))
    if control:
        board.add_student("control", "control", by_seed(control), None, "labels alone" + ships(control))
    final = shipped.with_rules(recipe.heads, val, context)
    if recipe.student.refit:
        final = again(shipped, 0, refit=final)
        board.add_student("refit", "refit", [final], None, "with the validation images, shipped")
    summary["shipped"] = "control" if control_wins else "student"
    answers = final.predict(plan.data.reported[1].photos, context)
    summary["lost_to_ensemble"] = board.gaps(board.predictions[ENSEMBLE], answers)
    return best, final
