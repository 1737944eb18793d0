"""From a recipe and its data to a plan: everything that can be checked or decided before training."""

from collections import Counter
from dataclasses import replace

import numpy as np

from potstill.config import HeadSettings, Recipe, StudentSettings, TeacherSettings
from potstill.errors import BadInput
from potstill.labelling.findings import NO_CLASS, WRONG
from potstill.labelling.suspects import find_suspects
from potstill.pipeline.defaults import with_balance, with_flip
from potstill.pipeline.minutes import teachers_in_time
from potstill.pipeline.networks import Networks
from potstill.progress import say
from potstill.runtime.backends.table import has_gpu_runtime
from potstill.store import Store
from potstill.student.candidates import plan_students
from potstill.student.speed import Stopwatch
from potstill.teachers.costs import prototype_costs, stated_costs
from potstill.teachers.planning import plan_teacher
from potstill.training.context import RunContext
from potstill.training.distributed import DistributedContext
from potstill.training.plan import Plan, TeacherPlan
from potstill.training.run_data import RunData
from potstill.training.throughput import forward_throughput


def make_plan(
    recipe: Recipe,
    data: RunData,
    store: Store,
    distributed: DistributedContext | None = None,
    networks: Networks | None = None,
    deadline: float | None = None,
) -> Plan:
    """Fetch and try each backbone, and fill in the recipe's defaults. No network makes a pass over the data yet."""
    distributed, networks = distributed or DistributedContext(), networks or Networks()
    device = distributed.device(recipe.device)
    context = RunContext(
        store, device, distributed=distributed, uneven=data.uneven, precision=recipe.training_precision
    )
    teacher_settings = [_with_head_names(teacher, data) for teacher in recipe.teachers]
    recipe = recipe.model_copy(update={"heads": data.rules(recipe), "teachers": teacher_settings})
    main_heads = _main_heads(recipe, data)
    student_heads = [data.head_name(name, "student.heads") for name in recipe.student.heads] or main_heads
    student = with_balance(recipe.student, data, "student").model_copy(update={"heads": student_heads})
    if device.type != "cpu":
        student = _with_serving_device(student, data)

    def planned(settings: TeacherSettings) -> TeacherPlan:
        return _plan_teacher(settings, recipe, main_heads, data, store, networks)

    if deadline is None:
        teachers = [planned(settings) for settings in recipe.teachers]
    else:
        teachers = teachers_in_time(recipe, planned, data, context, deadline)
    _check_student(student, teachers, data)
    student = distributed.broadcast(lambda: _with_views(student, teachers, data, context))
    recipe = recipe.model_copy(update={"teachers": [teacher.settings for teacher in teachers], "student": student})
    plan = _with_stated_costs(Plan(recipe, data, context, teachers, students=[]))

    students = plan_students(recipe, teachers, store, networks.student_source())
    student = student if student.is_searched else students[0].settings
    plan = Plan(recipe.model_copy(update={"student": student}), data, plan.context, teachers, students, deadline)
    Stopwatch(plan).require_budget()
    return plan


def _with_serving_device(student: StudentSettings, data: RunData) -> StudentSettings:
    """For a run on a GPU. Its search can time candidates there only if an installed runtime serves ONNX files there."""
    if student.serve_on == "cpu" or not student.is_searched or has_gpu_runtime():
        return student
    data.note(
        "The student is chosen for serving on this CPU, since no installed runtime runs its files on the GPU. "
        "To choose it for the GPU, install the extra [tensorrt] or [gpu]."
    )
    return student.model_copy(update={"serve_on": "cpu"})


def refine_plan(plan: Plan) -> Plan:
    """The last changes to views, data and losses, which need passes over the data."""
    augment = with_flip(plan.recipe, plan.data, plan.students[0].embedder, plan.context)
    recipe, context = plan.recipe.model_copy(update={"augment": augment}), replace(plan.context, augment=augment)
    plan = replace(plan, recipe=recipe, context=context)
    if plan.recipe.data.drop_suspects:
        plan = _without_suspects(plan)
    if not _uses_transport_loss(plan.recipe):
        return plan
    costs, train = dict(plan.context.costs), plan.data.train
    for head in train.heads:
        if not head.multi and head.name not in costs:
            costs[head.name] = prototype_costs(head, plan.teachers[0], train, plan.context)
    return replace(plan, context=replace(plan.context, costs=costs))


def _with_head_names(teacher: TeacherSettings, data: RunData) -> TeacherSettings:
    """With the data's spelling of each head that the teacher names."""
    key = f"teachers.{teacher.name}"
    tasks = [
        task.model_copy(update={"head": task.head and data.head_name(task.head, f"{key}.auxiliary")})
        for task in teacher.auxiliary
    ]
    return with_balance(teacher.model_copy(update={"auxiliary": tasks}), data, key)


def _main_heads(recipe: Recipe, data: RunData) -> list[str]:
    auxiliary = {task.head for teacher in recipe.teachers for task in teacher.auxiliary}
    main_heads = [head.name for head in data.catalog.heads if head.name not in auxiliary]
    if not main_heads:
        raise BadInput(
            "Every head is listed as an auxiliary task, so the student has none to learn. Remove the main head from "
            "the teachers' `auxiliary`."
        )
    return main_heads


def _plan_teacher(
    settings: TeacherSettings, recipe: Recipe, main_heads: list[str], data: RunData, store: Store, networks: Networks
) -> TeacherPlan:
    heads = data.catalog.with_heads([*main_heads, *(task.head for task in settings.auxiliary if task.head)]).heads
    words = {name: rule.words for name, rule in recipe.heads.items()}
    source = networks.teacher_source(settings.name)
    return plan_teacher(settings, heads, store, words, data.stages[settings.name], recipe.data.pad, source)


def _check_student(settings: StudentSettings, teachers: list[TeacherPlan], data: RunData) -> None:
    for head in data.catalog.with_heads(settings.heads).heads:
        if not any(head in teacher.heads for teacher in teachers):
            raise BadInput(
                f"No teacher knows the classes of {head.name!r}. Add one with `mode: frozen` or `mode: lora`."
            )
        if head.parent and head.parent not in settings.heads:
            raise BadInput(
                f"{head.name!r} depends on {head.parent!r}, which the student drops. Add it to student.heads."
            )
    if settings.refit and not len(data.test):
        raise BadInput("After `student.refit` only test images can judge the model, and there are none. Add some.")


def _with_views(
    settings: StudentSettings, teachers: list[TeacherPlan], data: RunData, context: RunContext
) -> StudentSettings:
    """With as many `views` as the teachers can label in `view_minutes`."""
    if not settings.view_minutes:
        return settings
    # Untuned teachers on one backbone share its pass.
    passes = {plan.settings.name if plan.settings.tuned else plan.embedder.key: plan.embedder for plan in teachers}
    seconds_per_image = sum(
        1 / forward_throughput(embedder, data.train.photos, context) for embedder in passes.values()
    )
    seconds_per_view = seconds_per_image * (len(data.train) + len(data.unlabelled)) / context.distributed.world_size
    views = min(int(60 * settings.view_minutes / seconds_per_view), settings.epochs - 1)
    say(f"  {views} views per image fit into the time budget")
    return settings.model_copy(update={"views": views, "view_minutes": None})


def _uses_transport_loss(recipe: Recipe) -> bool:
    return any(settings.transport_weight for settings in (*recipe.teachers, recipe.student))


def _with_stated_costs(plan: Plan) -> Plan:
    """With the transport costs that come from a file or from text."""
    costs = {}
    for head in plan.data.catalog.heads:
        if _uses_transport_loss(plan.recipe) and not head.multi:
            rule = plan.recipe.heads.get(head.name, HeadSettings())
            if (stated := stated_costs(head, rule, plan.teachers, plan.context)) is not None:
                costs[head.name] = stated
    return replace(plan, context=replace(plan.context, costs=costs))


def _without_suspects(plan: Plan) -> Plan:
    data, context = plan.data, plan.context
    for teacher in plan.teachers:
        if not teacher.ready:
            teacher.training_embedder.features(data.train.photos, context)  # All processes share this pass.
    suspects = context.distributed.broadcast(lambda: list(find_suspects(data.train, plan.teachers, context)))
    dropped = {suspect.row: suspect.kind for suspect in suspects if suspect.kind in (WRONG, NO_CLASS)}
    kinds = Counter(dropped.values())
    data.note(
        f"Left out of training: {kinds[WRONG]} images that seem wrongly labelled, and {kinds[NO_CLASS]} that seem "
        "to fit no class. `potstill audit` shows such images."
    )
    kept_rows = np.setdiff1d(np.arange(len(data.train)), list(dropped))
    return replace(plan, data=replace(data, train=data.train.take(kept_rows)))
