"""The rows of the result table. Teachers, ensemble, student and exported files are all scored the same way."""

from collections.abc import Mapping, Sequence
from typing import Any

from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.modeling.ensemble import Ensemble, Teacher
from potstill.pipeline.plan import Plan, forward_rate
from potstill.predictions import Predictions
from potstill.student.training import Student

Result = dict[str, Any]


def result(
    plan: Plan, role: str, name: str, predictions: Predictions, size: int, speed: float | None, note: str
) -> Result:
    split, catalog = plan.data.reported
    heads = {head: outcomes.headline() for head, outcomes in Outcomes.by_head(predictions, catalog).items()}
    facts = {"bytes": size, "images_per_second": speed, "note": note}
    return {"name": name, "role": role, "split": split, "images": len(catalog), "heads": heads} | facts


def teacher_predictions(plan: Plan, model: Teacher | Ensemble) -> Predictions:
    """On the reported split, with temperatures and thresholds from validation data."""
    val, photos = plan.data.val, plan.data.reported[1].photos
    val_logits = model.logits(val.photos, plan.bench)
    heads = calibrate([head for head in val.heads if head.name in val_logits], val_logits, val.targets)
    return predictions_from(photos.ids, heads, model.logits(photos, plan.bench))


def teacher_result(plan: Plan, teacher: Teacher, mode: str) -> Result:
    speed = forward_rate(teacher.embedder, plan.data.val.photos, plan.bench)
    note = f"{mode}, PyTorch on {plan.bench.device}"
    return result(
        plan,
        "teacher",
        f"teacher {teacher.name}",
        teacher_predictions(plan, teacher),
        teacher.embedder.bytes,
        speed,
        note,
    )


def ensemble_result(plan: Plan, ensemble: Ensemble, teachers: Mapping[str, Result]) -> Result:
    names = [name for name in teachers if any(name in members for members in ensemble.factors.values())]
    speed = 1 / sum(1 / teachers[name]["images_per_second"] for name in names)
    size = sum(teachers[name]["bytes"] for name in names)
    return result(plan, "ensemble", "ensemble", teacher_predictions(plan, ensemble), size, speed, " + ".join(names))


def student_results(plan: Plan, students: Sequence[Student], control: Student | None, shipped: Student) -> list[Result]:
    """A student is on the frontier when no faster one is as good on validation data."""
    photos, rows = plan.data.reported[1].photos, []
    timed = [(s, finalist.speed) for s, finalist in zip(students, plan.students, strict=True) if finalist.speed]

    def add(role: str, name: str, student: Student, speed: float | None, note: str) -> None:
        embedder = student.plan.embedder
        if speed is None:
            speed, note = forward_rate(embedder, photos, plan.bench), f"{note}, PyTorch on {plan.bench.device}"
        note += ", shipped" * (student is shipped)
        rows.append(result(plan, role, name, student.predict(photos, plan.bench), embedder.bytes, speed, note))

    for student, speed in timed:
        faster = (other for other, theirs in timed if theirs.images_per_second > speed.images_per_second)
        note = "distilled, as ONNX" + ", on the frontier" * all(other.val_score < student.val_score for other in faster)
        add("student", f"student {student.plan.title}", student, speed.images_per_second, note)
    if not timed:
        add("student", "student", students[0], None, "distilled")
    if control:
        add("control", "control", control, None, "labels alone")
    return rows


def student_gaps(plan: Plan, ensemble: Ensemble, student: Student) -> dict[str, dict[str, float]]:
    """Per head, how much of the main metric the student loses against the ensemble, with the paired interval."""
    catalog = plan.data.reported[1]
    taught = Outcomes.by_head(teacher_predictions(plan, ensemble), catalog)
    learned = Outcomes.by_head(student.predict(catalog.photos, plan.bench), catalog)
    return {name: vars(taught[name].drop_to(own, own.head.main_metric)) for name, own in learned.items()}
