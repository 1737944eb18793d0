"""`distill`: the third stage. It trains the student and its control, and settles which model ships."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytorch_lightning import Callback

from potstill.models.devices import using_torch
from potstill.progress import say
from potstill.student.training import StudentTraining
from potstill.teachers.ensemble import Ensemble
from potstill.tours.same_room import with_same_room
from potstill.training.customisation import Customisation, Loss, Transform
from potstill.training.embedding import with_embedding
from potstill.training.plan import Plan, StudentPlan
from potstill.training.trained import TrainedModel


@dataclass(frozen=True)
class Student:
    """What `distill` returns."""

    model: TrainedModel
    """The model that ships, with the recipe's thresholds. Pass it to `export_student`."""
    is_control: bool
    """Whether that is the control, because it beat the distilled student on validation data."""
    finalists: list[list[TrainedModel]]
    """For each of the plan's students, its model by seed. Only the best is trained with further seeds."""
    control: list[TrainedModel]
    """The best of the controls, by seed. Empty if the recipe asks for none."""


@dataclass(frozen=True)
class _Trained:
    """A model, and the training that can be repeated with another seed or more data."""

    training: StudentTraining
    model: TrainedModel


@using_torch()
def distill(
    plan: Plan,
    ensemble: Ensemble,
    *,
    loss: Loss | None = None,
    transform: Transform | None = None,
    callbacks: Sequence[Callback] = (),
) -> Student:
    """Train the student on the ensemble's answers, and a control on the labels alone. The better one ships.

    `loss` takes a `TrainingStep` and returns what the student minimises. `transform` takes the place of the recipe's
    `augment`, for the control too: it gets a PIL image, and returns one or a uint8 tensor. `callbacks` go to the
    student's Lightning trainer. With any of these, or with a `Network` as the student, it is always trained anew.
    """
    custom = Customisation(loss, transform, callbacks)
    finalists = [_train_finalist(plan, student, ensemble, custom) for student in plan.students]
    ranks = [(finalist.model.val_score, -finalist.model.val_loss) for finalist in finalists]
    best = finalists[plan.context.distributed.broadcast(lambda: ranks.index(max(ranks)))]
    control = _train_best_control(best.training)

    is_control = plan.context.distributed.broadcast(
        lambda: bool(control and control.model.val_score > best.model.val_score)
    )
    if is_control:
        plan.data.note("The control, trained on labels alone, beat the student on validation data, so it ships.")
    return Student(
        finalists=[_by_seed(plan, finalist) if finalist is best else [finalist.model] for finalist in finalists],
        control=_by_seed(plan, control) if control else [],
        model=_finished(plan, control if control and is_control else best, ensemble),
        is_control=is_control,
    )


def _train_finalist(plan: Plan, student: StudentPlan, ensemble: Ensemble, custom: Customisation) -> _Trained:
    custom.check_student(student.settings)
    say(f"Student: {student.title}")
    settings = student.settings
    if custom.transform is not None:
        # The teachers' stored views are of the built-in augmentation, so the student learns their whole-photo answers.
        settings = settings.model_copy(update={"views": 0})
    training = StudentTraining(
        plan=student,
        settings=settings,
        train=plan.student_train,
        val=plan.student_val,
        seed=plan.recipe.seed,
        context=plan.context,
        ensemble=ensemble,
        unlabelled=plan.data.unlabelled,
        custom=custom,
    )
    return _Trained(training, training.model())


def _train_best_control(student: StudentTraining) -> _Trained | None:
    """One control for each of `control_rates`, of which the one with the lowest validation loss counts."""
    settings, controls = student.settings, []
    assert settings.learning_rate is not None
    without_label = len(student.train) - len(student.train.labelled()) + len(student.unlabelled or ())
    for factor in settings.control_rates:
        # Without teachers, stored views are of use only as stored activations.
        views = settings.views if settings.store_activations else 0
        training = replace(
            student,
            settings=settings.model_copy(update={"learning_rate": settings.learning_rate * factor, "views": views}),
            train=student.train.labelled(),
            ensemble=None,
            unlabelled=None,
            repeated_images=without_label if settings.control_same_steps else 0,
            custom=Customisation(transform=student.custom.transform),
        )
        controls.append(_Trained(training, training.model()))
    if not controls:
        return None
    losses = [control.model.val_loss for control in controls]
    return controls[student.context.distributed.broadcast(lambda: losses.index(min(losses)))]


def _by_seed(plan: Plan, first: _Trained) -> list[TrainedModel]:
    """The model, and the same one trained with each further seed and that seed's ensemble."""
    models, training = [first.model], first.training
    for repeat in range(1, plan.recipe.seeds):
        ensemble = training.ensemble.of_repeat(repeat) if training.ensemble else None
        models.append(replace(training, seed=training.seed + repeat, ensemble=ensemble).model())
    return models


def _finished(plan: Plan, winner: _Trained, ensemble: Ensemble) -> TrainedModel:
    """The winner with the recipe's thresholds, refitted and with an embedding if the recipe asks for those."""
    settings = plan.recipe.student
    model = winner.model.with_rules(plan.recipe.heads, plan.student_val, plan.context)
    if settings.refit:
        model = winner.training.refitted(model)
    if settings.embedding:
        model = with_embedding(model, [teacher.embedder for teacher in ensemble.members], plan)
        model = with_same_room(model, plan)
    return model
