"""`prepare`: what comes before the stages."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from potstill.config.resolve import Overrides, RecipeSource, recipe_options
from potstill.data.stored_frames import Frame, stored, with_frames_stored
from potstill.errors import require_extra
from potstill.outputs import PathLike
from potstill.pipeline.networks import Networks, StudentChoice, TeacherChoice
from potstill.pipeline.warm_start import starting_from
from potstill.store import Store
from potstill.training.recipes import training_recipe

if TYPE_CHECKING:
    from potstill.training.plan import Plan


def prepare(
    source: RecipeSource | Frame,
    *,
    teachers: Sequence[TeacherChoice] | None = None,
    student: StudentChoice | None = None,
    start_from: PathLike | None = None,
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    minutes: float | None = None,
    logs: PathLike = "logs",
    check_only: bool = False,
    **data: Any,
) -> "Plan":
    """Read and split the data, and try each backbone, so that what cannot work is refused before any training.

    `source` is labelled images by path or URL, a frame, or a recipe: a YAML file, a dict or a `Recipe`. `teachers`
    takes the place of the recipe's, and each is a `Network`, an `nn.Module`, a backbone's name, a model folder or a
    dict of a teacher's keys. `student` is a `Network` or an `nn.Module`. `overrides` are dotted recipe keys with their
    values, and `data` takes the recipe's data keys, such as `labels`, `group` and `unlabelled`. `logs` is the folder
    for `report.loggers`. `minutes` plans the stages to end within that time from now. With `check_only`, the passes
    over the data for `flip: auto`, for `drop_suspects` and for transport costs are left out. `start_from` is a finished
    model, which becomes the student's first weights and takes the place of the recipe's teachers.
    """
    started, networks = time.monotonic(), Networks.of(teachers, student)
    source, data = stored(source, data), with_frames_stored(data)
    require_extra("cpu", "onnxruntime")
    options = recipe_options(data, device) | networks.recipe_keys | {"minutes": minutes}
    overrides = starting_from(start_from, source, preset, options, overrides)
    recipe = training_recipe(source, preset, options, overrides)
    deadline = started + 60 * recipe.minutes if recipe.minutes else None

    # Only now, so that a mistake in the recipe is reported before these slow imports.
    from potstill.models.devices import using_torch
    from potstill.pipeline.data import read_data
    from potstill.pipeline.planning import make_plan, refine_plan
    from potstill.training.distributed import DistributedContext
    from potstill.training.loggers import make_loggers

    distributed = DistributedContext.join()
    store = Store(rank=distributed.rank, processes=distributed.world_size)
    loggers = make_loggers(recipe.report.loggers, Path(logs))
    with using_torch():
        plan = make_plan(recipe, read_data(recipe, store), store, distributed, networks, deadline)
        plan = replace(plan, context=replace(plan.context, loggers=loggers))
        return plan if check_only else refine_plan(plan)
