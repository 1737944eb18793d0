"""A run without any labels: a finished model's answers take their place."""

from dataclasses import replace

import numpy as np

from potstill.artifact import is_model_folder
from potstill.config import Recipe
from potstill.data.catalog import Catalog, check_classes
from potstill.data.labels import UNKNOWN
from potstill.data.unlabelled import is_unlabelled, unlabelled_catalog
from potstill.errors import BadInput
from potstill.evaluation.calibration import predictions_from
from potstill.store import Store
from potstill.teachers.ready import own_heads, plan_ready_teacher
from potstill.training.context import RunContext
from potstill.training.distributed import DistributedContext


def is_labelled_by_teacher(recipe: Recipe) -> bool:
    """Whether the photos have no labels, and the only teacher is a finished model that can give them some."""
    teacher, *others = recipe.teachers
    is_finished = teacher.mode == "ready" and is_model_folder(teacher.backbone)
    return is_finished and not others and is_unlabelled(recipe.data)


def teacher_labelled_catalog(recipe: Recipe, store: Store) -> Catalog:
    """The run's photos with the teacher's heads and answers. The store keeps its logits for the later stages."""
    (teacher,) = recipe.teachers
    catalog, heads = unlabelled_catalog(recipe.data, store), own_heads(teacher)
    plan = plan_ready_teacher(teacher, heads, recipe.data.pad)
    assert plan.ready_heads is not None
    context = RunContext(store, DistributedContext.join().device(recipe.device), precision=recipe.training_precision)
    logits = plan.embedder.logits(plan.ready_heads, catalog.photos, context)
    answers = predictions_from(catalog.photos.ids, heads, logits).as_served()
    for head in heads:
        targets = answers.decisions(head.name).astype(np.int8)
        is_ruled_out = np.isnan(answers.scores[head.name]).any(axis=1)
        targets[is_ruled_out if head.multi else ~targets.any(axis=1)] = UNKNOWN
        catalog = catalog.with_head(head.model_copy(update={"temperature": 1.0, "abstain_below": 0.0}), targets)
    try:
        check_classes(catalog, recipe.data.source)
    except BadInput as error:
        raise BadInput(
            f"Teacher {teacher.name} gives the {len(catalog):,} photos in {recipe.data.source} answers that a student "
            "cannot learn from: either all are the same, or nearly all differ. Give more photos, with several of "
            "each class that the student is to know."
        ) from error
    catalog.notes.append(
        f"The photos have no labels, so teacher {teacher.name} labels them. All scores measure agreement with that "
        "model, not accuracy."
    )
    return replace(catalog, model_labelled=np.ones(len(catalog), bool))
