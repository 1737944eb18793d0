"""Everything that can be checked before training."""

from dataclasses import dataclass, replace

from potstill.config import AugmentSettings, HeadSettings, Recipe, StudentSettings, TeacherSettings
from potstill.data.catalog import Catalog
from potstill.errors import BadInput
from potstill.models.devices import choose_device
from potstill.pipeline.data import Data
from potstill.pipeline.defaults import with_balance, with_flip
from potstill.progress import say
from potstill.store import Store
from potstill.student.candidates import Finalist, choose_students
from potstill.teachers.costs import stated_costs
from potstill.teachers.planning import TeacherPlan, plan_teacher
from potstill.training.distributed import DistributedContext
from potstill.training.features import RunContext
from potstill.training.throughput import forward_throughput

# Stands in where no view is drawn, so that a workbench never holds `flip: auto`.
_WHOLE_PHOTOS_ONLY = AugmentSettings(flip=False)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With every default that depends on a backbone or the data filled in."""
    data: Data
    context: RunContext
    teachers: list[TeacherPlan]
    students: list[Finalist]

    @property
    def lessons(self) -> tuple[Catalog, Catalog]:
        """The training and validation images, with the heads that the student keeps."""
        heads = self.recipe.student.heads
        return self.data.train.with_heads(heads), self.data.val.with_heads(heads).labelled()

    @property
    def transports(self) -> bool:
        return any(settings.transport_weight for settings in (*self.recipe.teachers, self.recipe.student))


def make_plan(recipe: Recipe, data: Data, store: Store, distributed: DistributedContext | None = None) -> Plan:
    distributed, rules = distributed or DistributedContext(), data.rules(recipe)
    device = choose_device(recipe.device, distributed.local_rank)
    context = RunContext(store, device, _WHOLE_PHOTOS_ONLY, distributed, uneven=data.uneven)
    settings = [
        with_balance(_with_head_names(teacher, data), data, f"teachers.{teacher.name}") for teacher in recipe.teachers
    ]
    auxiliary = {task.head for teacher in settings for task in teacher.auxiliary}
    main = [head.name for head in data.catalog.heads if head.name not in auxiliary]
    if not main:
        raise BadInput("Every head is auxiliary. Take the one that matters out of the teachers' `auxiliary`.")
    kept = [data.head_name(name, "student.heads") for name in recipe.student.heads] or main
    teachers = []
    for own in settings:
        heads = data.catalog.with_heads([*main, *(task.head for task in own.auxiliary if task.head)]).heads
        words = {name: rule.words for name, rule in rules.items()}
        teachers.append(plan_teacher(own, heads, store, words, data.stages[own.name], recipe.data.pad))
    _check_student(recipe.student, kept, teachers, data)
    student = with_balance(recipe.student, data, "student").model_copy(update={"heads": kept})
    student = distributed.broadcast(lambda: _with_views(student, teachers, data, context))
    plan = Plan(recipe.model_copy(update={"student": student, "heads": rules}), data, context, teachers, [])
    if plan.transports:
        single = [head for head in data.catalog.heads if not head.multi]
        costs = {
            head.name: stated_costs(head, rules.get(head.name, HeadSettings()), teachers, context) for head in single
        }
        context = replace(context, costs={name: own for name, own in costs.items() if own is not None})
    students = choose_students(student, *plan.lessons, context)
    resolved = {"teachers": [teacher.settings for teacher in teachers], "student": students[0].plan.settings}
    context = replace(context, augment=with_flip(recipe, data, students[0].plan.embedder, context))
    return Plan(
        plan.recipe.model_copy(update=resolved | {"augment": context.augment}), data, context, teachers, students
    )


def _with_head_names(teacher: TeacherSettings, data: Data) -> TeacherSettings:
    key = f"teachers.{teacher.name}.auxiliary"
    tasks = [
        task.model_copy(update={"head": task.head and data.head_name(task.head, key)}) for task in teacher.auxiliary
    ]
    return teacher.model_copy(update={"auxiliary": tasks})


def _check_student(settings: StudentSettings, kept: list[str], teachers: list[TeacherPlan], data: Data) -> None:
    for head in data.catalog.with_heads(kept).heads:
        if not any(head in teacher.heads for teacher in teachers):
            raise BadInput(
                f"No teacher knows the classes of {head.name!r}. Add one with `mode: frozen` or `mode: lora`."
            )
        if head.parent and head.parent not in kept:
            raise BadInput(
                f"{head.name!r} depends on {head.parent!r}, which the student drops. Add it to student.heads."
            )
    if settings.refit and not len(data.test):
        raise BadInput("After `student.refit` only test images can judge the model, and there are none. Add some.")


def _with_views(
    settings: StudentSettings, teachers: list[TeacherPlan], data: Data, context: RunContext
) -> StudentSettings:
    if not settings.view_minutes:
        return settings
    # Untuned teachers on one backbone share its pass.
    passes = {own.settings.name if own.settings.tuned else own.embedder.key: own.embedder for own in teachers}
    each = (
        sum(1 / forward_throughput(embedder, data.train.photos, context) for embedder in passes.values())
        / context.distributed.size
    )
    views = min(int(60 * settings.view_minutes / each / (len(data.train) + len(data.extra))), settings.epochs - 1)
    say(f"  {views} views per image fit into the time budget")
    return settings.model_copy(update={"views": views, "view_minutes": None})
