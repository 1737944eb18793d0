"""The stages of a run, one after the other, and putting what they made into the run's folder."""

import time
from pathlib import Path

from potstill.config import Recipe
from potstill.errors import CheckFailed
from potstill.export.publishing import publish, saved_teachers
from potstill.export.student import export_student
from potstill.models.devices import using_torch
from potstill.pipeline.data import read_data
from potstill.pipeline.results import RunSummary
from potstill.pipeline.summary import SummaryBuilder, data_summary, write_recipe_and_summary
from potstill.run_folder import MODEL, TEACHERS, RunFolder
from potstill.store import Store
from potstill.student.distill import check_customisation, distill
from potstill.teachers.saving import save_teachers
from potstill.teachers.selection import build_ensemble
from potstill.teachers.training import train_teachers
from potstill.training.customisation import Customisation
from potstill.training.distributed import DistributedContext
from potstill.training.plan import Plan


def run_stages(
    plan: Plan, builder: SummaryBuilder, staged: Path | None, until: str | None, custom: Customisation
) -> None:
    """Train up to the stage `until`, and write into `staged`. Under `torchrun`, only the main process has that."""
    teachers = train_teachers(plan)
    if staged:
        save_teachers(plan, teachers, staged / TEACHERS)
    builder.add_teachers(teachers)
    if until == "teachers":
        return

    ensemble = build_ensemble(plan, teachers)
    builder.add_ensemble(ensemble)
    if until == "ensemble":
        return

    student = distill(plan, ensemble, loss=custom.loss, transform=custom.transform, callbacks=custom.callbacks)
    builder.add_student(student)
    if until == "student" or not staged:
        return

    try:
        exported = export_student(plan, student.model, staged, results=builder.summary["results"])
    except CheckFailed as failure:
        exported = failure.result  # The summary says so, and `run` raises once all is written.
    builder.add_export(exported)


@using_torch()
def run_into_folder(plan: Plan, out: RunFolder, until: str | None, custom: Customisation, started: float) -> RunSummary:
    """Run the stages, and then replace the folder's files all together."""
    check_customisation(plan, custom)
    if custom.has_code:
        plan.data.note("The student uses your own loss, transform or callbacks, which the run's recipe does not hold.")
    builder = SummaryBuilder(plan, out.path, started)
    if not plan.context.distributed.is_main_process:
        run_stages(plan, builder, None, until, custom)
        return builder.summary
    with out.claimed():
        staged = out.staging("outputs")
        run_stages(plan, builder, staged, until, custom)
        _publish(out, staged, builder.recipe, builder.summary)
    return builder.summary


def read_data_into_folder(recipe: Recipe, out: RunFolder, started: float) -> RunSummary:
    """The run that stops after `data`, for which no backbone is fetched."""
    distributed = DistributedContext.join()
    data = read_data(recipe, Store(rank=distributed.rank, processes=distributed.world_size))
    summary = data_summary(out.path, data, time.monotonic() - started)
    if distributed.is_main_process:
        with out.claimed():
            _publish(out, out.staging("outputs"), recipe, summary)
    return summary


def _publish(out: RunFolder, staged: Path, recipe: Recipe, summary: RunSummary) -> None:
    # A run that makes no model leaves an existing one together with its own recipe and summary.
    if summary["model"] or not (out.path / MODEL).exists():
        write_recipe_and_summary(staged, recipe, summary)
    publish(out, staged, [name for name in saved_teachers(recipe) if (staged / name).exists()])
