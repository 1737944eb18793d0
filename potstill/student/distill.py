"""`distill`: the third stage. It trains the student and its control, and settles which model ships."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pytorch_lightning import Callback

from potstill.errors import CheckFailed
from potstill.models.devices import using_torch
from potstill.progress import say
from potstill.student.durations import Durations
from potstill.student.results import SearchSummary
from potstill.student.search import Search
from potstill.student.shortening import shortened
from potstill.student.training import StudentTraining
from potstill.student.trials import Judge
from potstill.teachers.ensemble import Ensemble
from potstill.tours.same_room import with_same_room
from potstill.training.customisation import Customisation, Loss, Transform
from potstill.training.embedding import with_embedding
from potstill.training.plan import Plan, StudentPlan
from potstill.training.trained import TrainedModel
from potstill.training.unfamiliar import with_unfamiliar


@dataclass(frozen=True)
class Student:
    """What `distill` returns."""

    model: TrainedModel
    """The model that ships, with the recipe's thresholds. Pass it to `export_student`."""
    is_control: bool
    """Whether that is the control, because it beat the distilled student on validation data."""
    distilled: list[TrainedModel]
    """The student that learned from the ensemble, by seed."""
    control: list[TrainedModel]
    """The best of the controls, by seed. Empty if the recipe asks for none."""
    search: SearchSummary | None = None
    """The candidates and why this one won. None if the recipe names the student."""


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

    Unless the recipe names the student, a search finds it first. Raises `CheckFailed` if none is within `max_drop`.

    `loss` takes a `TrainingStep` and returns what the student minimises. `transform` takes the place of the recipe's
    `augment`, for the control too: it gets a PIL image, and returns one or a uint8 tensor. `callbacks` go to the
    student's Lightning trainer. With any of these, or with a `Network` as the student, it is always trained anew.
    """
    custom = Customisation(loss, transform, callbacks)
    check_customisation(plan, custom)

    def training_of(student: StudentPlan) -> StudentTraining:
        return _training(plan, student, ensemble, custom)

    if plan.recipe.student.is_searched:
        distilled, search = _train_winner(Search(plan, ensemble, training_of), custom.has_code)
    else:
        distilled, search = _train(training_of(_in_time(plan.students[0], Durations(plan), ensemble))), None
    control = _train_best_control(distilled.training)

    is_control = plan.context.distributed.broadcast(
        lambda: bool(control and control.model.val_score > distilled.model.val_score)
    )
    if is_control:
        plan.data.note("The control, trained on labels alone, beat the student on validation data, so it ships.")
    return Student(
        distilled=_by_seed(plan, distilled),
        control=_by_seed(plan, control) if control else [],
        model=_finished(plan, control if control and is_control else distilled, ensemble),
        is_control=is_control,
        search=search,
    )


def check_customisation(plan: Plan, custom: Customisation) -> None:
    """Raise `BadInput` if the user's code cannot work for one of the plan's students."""
    # Stored activations that only a candidate asks for give way to a transform.
    as_asked = {"store_activations": plan.recipe.student.store_activations}
    for student in plan.students:
        custom.check_student(student.settings.model_copy(update=as_asked))


def _training(plan: Plan, student: StudentPlan, ensemble: Ensemble, custom: Customisation) -> StudentTraining:
    settings, unlabelled = student.settings, plan.data.unlabelled
    if custom.transform is not None:
        # The teachers' stored views are of the built-in augmentation, so the student learns their whole-photo answers.
        settings = settings.model_copy(update={"views": 0, "store_activations": False})
        student = replace(student, settings=settings, embedder=student.embedder.from_pixels())
    return StudentTraining(
        plan=student,
        settings=settings,
        train=plan.student_train,
        val=plan.student_val,
        seed=plan.recipe.seed,
        context=plan.context,
        ensemble=ensemble,
        unlabelled=unlabelled.take(np.arange(len(unlabelled))[: settings.max_unlabelled]),
        custom=custom,
    )


def _train(training: StudentTraining) -> _Trained:
    say(f"Student: {training.plan.title}")
    return _Trained(training, training.model())


def _in_time(student: StudentPlan, durations: Durations, ensemble: Ensemble) -> StudentPlan:
    """The student, with less training if the recipe's `minutes` ask for that."""
    plan = durations.plan
    if plan.deadline is None:
        return student
    seconds = plan.context.distributed.broadcast(lambda: sum(1 / plan.throughput(e) for e in ensemble.embedders))
    return shortened(student, durations, seconds / plan.context.distributed.world_size)


def _train_winner(search: Search, has_code: bool) -> tuple[_Trained, SearchSummary]:
    """Search, and train the winner in full. Raises `CheckFailed` if even that leaves it beyond `max_drop`."""
    plan, (winner, reason) = search.plan, search.run()
    student = winner.plan
    if student.settings.epochs and search.needs_no_tuning(winner) and not (has_code or student.settings.refit):
        student = replace(student, settings=student.settings.model_copy(update={"epochs": 0}))
        reason += " It is that close with fitted heads alone, so its backbone is not tuned."
    trained = _train(search.training_of(_in_time(student, search.durations, search.ensemble)))
    max_drop = plan.recipe.student.max_drop
    if max_drop is not None and winner.drop.value > max_drop:
        val = plan.student_val
        judge = Judge.of(plan, val, search.ensemble.logits(val.photos, plan.context))
        drop = judge.drop(trained.training.logits(val.photos))
        if drop.value > max_drop:
            enough = math.ceil(1000 * min(drop.value, winner.drop.value)) / 1000
            others = "loosen the speed budget" if plan.recipe.student.has_budget else "list larger student.candidates"
            raise CheckFailed(
                f"No student is within student.max_drop={max_drop:g} of the ensemble. The closest, "
                f"{winner.plan.title}, is {drop} below it. Set student.max_drop={enough:g}, add unlabelled photos, "
                f"or {others}. Finished training is kept."
            )
        reason += f" After full training it is {drop} below the ensemble on validation data."
    return trained, search.summary(winner, trained.training.plan, reason)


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
    """The winner with the recipe's thresholds, refitted and with more outputs if the recipe asks for those."""
    settings = plan.recipe.student
    model = winner.model.with_rules(plan.recipe.heads, plan.student_val, plan.context)
    if settings.refit:
        model = winner.training.refitted(model)
    if settings.embedding:
        model = with_embedding(model, [teacher.embedder for teacher in ensemble.members], plan)
        model = with_same_room(model, plan)
    if settings.unfamiliar_share:
        model = with_unfamiliar(model, plan)
    return model
