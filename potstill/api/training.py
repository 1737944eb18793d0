"""`potstill.run` and `potstill.demo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from potstill.api import PathLike
from potstill.config.resolve import Overrides, is_recipe, packaged_settings, resolve_recipe
from potstill.errors import BadInput, CannotMeasure, CheckFailed, require_extra, suggest
from potstill.machine import gpus
from potstill.pipeline.folder import RECIPE, RunFolder
from potstill.store import Store, make_key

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

    `data` takes the recipe's data keys: `labels`, `group`, `root`, `empty` and `skip_missing`.
    Raises `CheckFailed`, which carries the summary, if the FP32 or FP16 file fails parity.
    """
    source = Path(source)
    if until not in (None, *STAGES):
        raise BadInput(f"There is no stage {until!r}. {suggest(str(until), STAGES)}")

    options = {f"data.{key}": value for key, value in data.items()} | {"data.unlabelled": unlabelled, "device": device}
    # Before the slow imports, so that a mistake in the recipe is reported at once.
    recipe = resolve_recipe(source, preset, "balanced" if device != "cpu" and gpus() else "fast", options, overrides)
    folder = RunFolder(Path(out) if out else Path("runs") / _run_name(source))
    folder.check()
    require_extra("train", "torch", "timm", "transformers", "peft", "pytorch_lightning", "onnxscript")
    require_extra("cpu", "onnxruntime")
    import torch

    from potstill.modeling.devices import choose_device
    from potstill.pipeline.plan import estimate, make_plan, read_data
    from potstill.pipeline.stages import run_stages

    if choose_device(recipe.device).type == "cpu":
        recipe = resolve_recipe(source, preset, "fast", options, overrides)
    store = Store()
    try:
        if dry_run:
            plan = make_plan(recipe, read_data(recipe, store), store)
            facts = {"recipe": plan.recipe.model_dump(mode="json"), "data": plan.data.summary()}
            return facts | {"device": str(plan.bench.device), "store": str(store.root), "steps": estimate(plan)}
        summary = run_stages(recipe, folder, store, until)
    except torch.OutOfMemoryError as error:
        raise CannotMeasure(
            "The GPU ran out of memory. Lower `batch_size` for the model named last, "
            "as in --set student.batch_size=16, and run again: finished work is kept."
        ) from error
    if not summary["passed"]:
        failed = [name for name, variant in summary["variants"].items() if not variant["passed"]]
        raise CheckFailed(
            f"Parity failed for {', '.join(failed)}; the table gives the reason. Try another student.", summary
        )
    return summary


def _run_name(source: Path) -> str:
    if is_recipe(source) and source.name != RECIPE:
        return source.stem
    return (source if source.is_dir() else source.parent).resolve().name


def demo(out: PathLike = "runs/demo") -> dict[str, Any]:
    """The whole job on scikit-learn's handwritten digits."""
    from potstill.data.digits import write_digits

    digits = Store().entry("demo", make_key("digits"), write_digits)
    return run(digits / "labels.csv", out, preset="fast", overrides=packaged_settings("demo"))
