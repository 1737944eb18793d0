"""A plan's training steps. None of them looks at a test image."""

from collections import Counter
from dataclasses import replace

import numpy as np

from potstill.labelling.suspects import NO_CLASS, WRONG, find_suspects
from potstill.pipeline.plan import Plan
from potstill.progress import say
from potstill.student.training import Student, train_student
from potstill.teachers.costs import prototype_costs
from potstill.teachers.ensemble import Ensemble, Teacher
from potstill.teachers.tuning import train_teacher


def prepare(plan: Plan) -> Plan:
    """The last changes to data and losses, which need the untuned teachers' features."""
    data, context = plan.data, plan.context
    if plan.recipe.data.drop_suspects:
        for teacher in (teacher for teacher in plan.teachers if not teacher.ready):
            teacher.training_embedder.features(data.train.photos, context)  # Shared by the whole distributed.
        found = context.distributed.broadcast(lambda: list(find_suspects(data.train, plan.teachers, context)))
        dropped = {suspect.row: suspect.kind for suspect in found if suspect.kind in (WRONG, NO_CLASS)}
        kinds = Counter(dropped.values())
        data.note(
            f"Left out of training: {kinds[WRONG]} images that seem wrongly labelled, and {kinds[NO_CLASS]} that seem "
            "to fit no class. `potstill audit` shows such images."
        )
        data = replace(data, train=data.train.take(np.setdiff1d(np.arange(len(data.train)), list(dropped))))
    if plan.transports:
        open_heads = [head for head in data.train.heads if not head.multi and head.name not in context.costs]
        costs = {head.name: prototype_costs(head, plan.teachers[0], data.train, context) for head in open_heads}
        context = replace(context, costs={**context.costs, **costs})
    return replace(plan, data=data, context=context)


def train_teachers(plan: Plan, repeat: int = 0) -> list[Teacher]:
    teachers = []
    for planned in plan.teachers:
        settings = planned.settings
        if settings.tuned or not repeat:
            again = f", seed {repeat}" * bool(repeat)
            say(f"Teacher {settings.name}: {settings.backbone}, {settings.mode}, on {plan.context.device}{again}")
        teachers.append(train_teacher(planned, plan.data.train, plan.data.val, plan.context, repeat))
    return teachers


def train_finalists(plan: Plan, ensemble: Ensemble) -> tuple[list[Student], Student]:
    """All of them, and the best on validation data."""
    (train, val), students = plan.lessons, []
    for finalist in plan.students:
        say(f"Student: {finalist.plan.title}")
        students.append(
            train_student(finalist.plan, ensemble, train, plan.data.extra, val, plan.recipe.seed, plan.context)
        )
    ranks = [(student.val_score, -student.val_loss) for student in students]
    return students, students[plan.context.distributed.broadcast(lambda: ranks.index(max(ranks)))]
