"""`potstill.run` and `potstill.demo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from potstill.config.resolve import Overrides, packaged_settings
from potstill.errors import BadInput, CheckFailed, require_extra, suggest
from potstill.export.publishing import check_run_folder, saved_teachers
from potstill.outputs import PathLike
from potstill.run_folder import RunFolder
from potstill.store import Store, make_key
from potstill.training.recipes import likely_recipe, recipe_options, training_recipe

STAGES = ("data", "teachers", "ensemble", "student", "export")


def run(
    source: PathLike,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    overrides: Overrides = (),
    unlabelled: PathLike | Sequence[PathLike] | None = None,
    device: str | None = None,
    until: str | None = None,
    dry_run: bool = False,
    **data: Any,
) -> dict[str, Any]:
    """Train, export and check a model, and return what `summary.json` holds.

    `data` takes the recipe's data keys: `labels`, `group`, `root`, `empty`, `rooms`, `pairs` and `skip_missing`.
    Raises `CheckFailed`, which carries the summary, if the FP32 or FP16 file fails parity.
    """
    source = Path(source)
    if until not in (None, *STAGES):
        raise BadInput(f"There is no stage {until!r}. {suggest(str(until), STAGES)}")

    options = recipe_options(data | {"unlabelled": unlabelled}, device)
    recipe, folder = likely_recipe(source, preset, options, overrides), RunFolder.choose(out, "run", source)
    check_run_folder(folder, saved_teachers(recipe))
    require_extra("cpu", "onnxruntime")
    recipe = training_recipe(source, preset, options, overrides)
    from potstill.models.devices import explaining_lack_of_memory
    from potstill.pipeline.data import read_data
    from potstill.pipeline.estimate import estimate
    from potstill.pipeline.plan import make_plan
    from potstill.pipeline.stages import run_stages
    from potstill.training.distributed import DistributedContext

    distributed = DistributedContext.join()
    store = Store(rank=distributed.rank, processes=distributed.size)
    with explaining_lack_of_memory():
        if dry_run:
            plan = make_plan(recipe, read_data(recipe, store), store, distributed)
            facts = {"recipe": plan.recipe.model_dump(mode="json"), "data": plan.data.summary()}
            return facts | {"device": str(plan.context.device), "store": str(store.root), "steps": estimate(plan)}
        summary = run_stages(recipe, folder, store, until, distributed)
    if not summary["passed"]:
        failed = [name for name, variant in summary["variants"].items() if not variant["passed"]]
        raise CheckFailed(
            f"Parity failed for {', '.join(failed)}; the table gives the reason. Try another student.", summary
        )
    return summary


def demo(out: PathLike = "runs/demo") -> dict[str, Any]:
    """The whole job on scikit-learn's handwritten digits."""
    from potstill.data.digits import write_digits

    digits = Store().entry("demo", make_key("digits"), write_digits)
    return run(digits / "labels.csv", out, preset="fast", overrides=packaged_settings("demo"))
