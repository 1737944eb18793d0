"""`run` and `demo`: the whole job in one call."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from potstill.config.resolve import (
    Overrides,
    RecipeSource,
    likely_recipe,
    packaged_settings,
    recipe_options,
    source_path,
)
from potstill.data.stored_frames import Frame, stored, with_frames_stored
from potstill.errors import BadInput, CheckFailed, PotstillError, suggest
from potstill.export.publishing import check_run_folder, saved_teachers
from potstill.export.registering import EXPERIMENT, check_registering, register
from potstill.outputs import PathLike
from potstill.pipeline.networks import Networks, StudentChoice, TeacherChoice
from potstill.pipeline.preparing import prepare
from potstill.pipeline.results import DryRun, RunSummary
from potstill.pipeline.warm_start import starting_from
from potstill.progress import duration, say
from potstill.run_folder import LOGS, RunFolder
from potstill.training.recipes import training_recipe

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from potstill.training.customisation import Loss, Transform

STAGES = ("data", "teachers", "ensemble", "student", "export")


@overload
def run(
    source: RecipeSource | Frame, out: PathLike | None = None, *, dry_run: Literal[True], **options: Any
) -> DryRun: ...


@overload
def run(
    source: RecipeSource | Frame,
    out: PathLike | None = None,
    *,
    teachers: Sequence[TeacherChoice] | None = None,
    student: StudentChoice | None = None,
    start_from: PathLike | None = None,
    loss: "Loss | None" = None,
    transform: "Transform | None" = None,
    callbacks: Sequence["Callback"] = (),
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    minutes: float | None = None,
    until: str | None = None,
    dry_run: Literal[False] = False,
    **data: Any,
) -> RunSummary: ...


def run(
    source: RecipeSource | Frame,
    out: PathLike | None = None,
    *,
    teachers: Sequence[TeacherChoice] | None = None,
    student: StudentChoice | None = None,
    start_from: PathLike | None = None,
    loss: "Loss | None" = None,
    transform: "Transform | None" = None,
    callbacks: Sequence["Callback"] = (),
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    minutes: float | None = None,
    until: str | None = None,
    dry_run: bool = False,
    **data: Any,
) -> RunSummary | DryRun:
    """Train, export and check a model in the folder `out`, and return what `summary.json` holds.

    This calls `prepare`, `train_teachers`, `build_ensemble`, `distill` and `export_student`, and writes the report.
    `loss`, `transform` and `callbacks` are as for `distill`, and the other arguments as for `prepare`. `until` names
    the last stage to run, and `dry_run` only checks and estimates. Raises `CheckFailed`, which carries the summary, if
    the FP32 or FP16 file fails parity or the model misses its speed budget, and without one if it misses `max_drop`.
    """
    started = time.monotonic()
    source, data = stored(source, data), with_frames_stored(data)
    if until not in (None, *STAGES):
        raise BadInput(f"There is no stage {until!r}. {suggest(str(until), STAGES)}")
    options = recipe_options(data, device) | Networks.of(teachers, student).recipe_keys | {"minutes": minutes}
    overrides = starting_from(start_from, source, preset, options, overrides)
    recipe = likely_recipe(source, preset, options, overrides)
    folder = RunFolder.choose(out, "run", source_path(source) or recipe.data.source)
    check_run_folder(folder, saved_teachers(recipe))
    name, experiment = recipe.report.register_as, recipe.report.mlflow_experiment
    goes_to_mlflow = (name is not None or experiment is not None) and until in (None, STAGES[-1])
    if goes_to_mlflow:
        check_registering(name, experiment or EXPERIMENT)

    if until == "data" and not dry_run:
        recipe = training_recipe(source, preset, options, overrides)
        from potstill.pipeline.stages import read_data_into_folder

        return read_data_into_folder(recipe, folder, started)

    plan = prepare(
        source,
        teachers=teachers,
        student=student,
        preset=preset,
        overrides=overrides,
        device=device,
        minutes=minutes,
        logs=folder.path / LOGS,
        check_only=dry_run,
        **data,
    )
    from potstill.pipeline.estimate import estimate
    from potstill.pipeline.stages import run_into_folder
    from potstill.training.customisation import Customisation

    if dry_run:
        return estimate(plan)
    summary = run_into_folder(plan, folder, until, Customisation(loss, transform, callbacks), started)
    say(f"Finished in {duration(time.monotonic() - started)}.")
    if "missed_budget" in summary:
        raise CheckFailed(summary["missed_budget"], summary)
    if not summary["passed"]:
        failed = [name for name, variant in summary["variants"].items() if not variant["passed"]]
        raise CheckFailed(
            f"Parity failed for {', '.join(failed)}; the table gives the reason. Try another student.", summary
        )
    if goes_to_mlflow and plan.context.distributed.is_main_process:
        try:
            register(folder.path, name, experiment=experiment or EXPERIMENT)
        except PotstillError as error:
            raise type(error)(f"{error} The model is kept, and `potstill register` logs it.", summary) from None
    return summary


def demo(out: PathLike = "runs/demo", seed: int = 0) -> RunSummary:
    """Run the whole job on drawn shapes, few of which have labels. `seed` is the recipe's."""
    from potstill.data.shapes import shapes_folder

    shapes, settings = shapes_folder(), packaged_settings("demo") | {"seed": seed}
    return run(shapes / "labels.csv", out, preset="fast", overrides=settings, unlabelled=[shapes / "unlabelled"])
