"""`train_teachers`: the first stage."""

from collections.abc import Sequence
from dataclasses import replace

from pytorch_lightning import Callback

from potstill.data.catalog import Catalog
from potstill.models.devices import using_torch
from potstill.models.sources import FinishedSource
from potstill.models.text import ZeroShotHeads
from potstill.progress import say
from potstill.store import make_key
from potstill.teachers.earlier_heads import earlier_weights
from potstill.teachers.on_demand import is_needless, needs_no_tuning
from potstill.teachers.sampling import fitting_images
from potstill.teachers.teacher import Teacher
from potstill.teachers.tuning import Tuning
from potstill.training.context import RunContext
from potstill.training.customisation import Customisation, Loss, Transform
from potstill.training.plan import Plan, TeacherPlan
from potstill.training.probes import enough_rows, fit_probe


@using_torch()
def train_teachers(
    plan: Plan, *, loss: Loss | None = None, transform: Transform | None = None, callbacks: Sequence[Callback] = ()
) -> list[Teacher]:
    """Fit each teacher's heads, and tune those whose `mode` is lora or full. Finished work is taken from the store.

    `loss`, `transform` and `callbacks` are as for `distill`, and apply to each teacher that is tuned. A teacher that is
    `on_demand` comes after the others, and is left out if they make next to no mistake.
    """
    custom = Customisation(loss, transform, callbacks)
    custom.check_teachers([teacher.settings for teacher in plan.teachers])
    teachers: list[Teacher] = []
    for planned in sorted(plan.teachers, key=lambda teacher: teacher.settings.on_demand):
        if not is_needless(planned, teachers, plan):
            teachers.append(_with_each_seed(planned, plan, custom))
    names = [planned.settings.name for planned in plan.teachers]
    return sorted(teachers, key=lambda teacher: names.index(teacher.name))


def _with_each_seed(planned: TeacherPlan, plan: Plan, custom: Customisation) -> Teacher:
    settings, val, context = planned.settings, plan.data.val, plan.context
    say(f"Teacher {settings.name}: {settings.backbone}, {settings.mode}, on {context.device}")
    train = fitting_images(settings, plan.data.train)
    if len(train) < len(plan.data.train):
        if settings.mode == "frozen":
            plan.data.note(
                f"Teacher {settings.name} fits its heads on {len(train):,} of the {len(plan.data.train):,} training "
                f"images. To use them all, set teachers.{settings.name}.on_demand=false."
            )
        return replace(_untuned_teacher(planned, train, val, context), sampled_images=len(train))
    if settings.tune_on_demand and not custom.has_code:
        untuned = _untuned_teacher(planned, train, val, context)
        if needs_no_tuning(untuned, plan):
            return untuned
    first, repeats = train_teacher(planned, train, val, context, 0, custom), []
    for seed in range(1, plan.recipe.seeds if settings.tuned else 1):
        say(f"Teacher {settings.name} again, with seed {seed}")
        repeats.append(train_teacher(planned, train, val, context, seed, custom))
    return replace(first, repeats=tuple(repeats))


def train_teacher(
    plan: TeacherPlan,
    train: Catalog,
    val: Catalog,
    context: RunContext,
    seed: int = 0,
    custom: Customisation | None = None,
) -> Teacher:
    """One teacher, with one seed."""
    untuned = _untuned_teacher(plan, train, val, context)
    if not plan.settings.tuned:
        return untuned
    train, val = _labelled_for(plan, train), _labelled_for(plan, val)
    teacher = Tuning(plan, untuned, train, val, context, seed, custom or Customisation()).teacher()
    if plan.settings.refit_heads and teacher.tuned:
        probe = fit_probe(teacher.embedder, train, val, plan.settings, context)
        return replace(teacher, key=probe.key, heads=probe.heads)
    return teacher


def _labelled_for(plan: TeacherPlan, images: Catalog) -> Catalog:
    return images.with_heads([head.name for head in plan.heads]).labelled()


def _untuned_teacher(plan: TeacherPlan, train: Catalog, val: Catalog, context: RunContext) -> Teacher:
    """The teacher with its backbone as it came, and with heads that are fitted unless its mode needs no fitting."""
    if plan.ready_heads is not None:
        picked_logits = [layer.get_parameter("weight").argmax(dim=1).tolist() for layer in plan.ready_heads.layers]
        key = make_key(plan.embedder.key, plan.heads, picked_logits)
        return Teacher(key, plan.embedder, plan.ready_heads, out_of_fold={}, tuned=False)
    settings, train, val = plan.settings, _labelled_for(plan, train), _labelled_for(plan, val)
    if plan.zero_shot is not None and settings.mode == "zero_shot":
        return _zero_shot_teacher(plan, plan.zero_shot, train, context)

    anchors = plan.zero_shot.weights() if plan.zero_shot else None
    finished = plan.source.artifact if isinstance(plan.source, FinishedSource) else None
    if finished and not (settings.hidden or finished.manifest.architecture.hidden):
        anchors = earlier_weights(finished, plan.training_embedder, train, context)
    # A finished model's backbone has learned from the training images, so no fold of them is held out from it.
    probe = fit_probe(plan.training_embedder, train, val, settings, context, out_of_fold=not finished, anchors=anchors)
    return Teacher(probe.key, plan.embedder, probe.heads, probe.out_of_fold, tuned=False)


def _zero_shot_teacher(plan: TeacherPlan, heads: ZeroShotHeads, train: Catalog, context: RunContext) -> Teacher:
    key = make_key(plan.embedder.key, [values.round(3).tolist() for values in heads.weights().values()])
    # It has seen no label, so its answers for the training images are as good as out-of-fold ones.
    out_of_fold = {
        head.name: plan.embedder.logits(heads, train.photos.take(enough_rows(train, head)), context)[head.name]
        for head in train.heads
    }
    return Teacher(key, plan.embedder, heads, out_of_fold, tuned=False)
