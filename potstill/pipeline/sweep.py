"""`sweep`: searching a recipe's settings."""

from pathlib import Path
from typing import Any

from potstill.config import Recipe
from potstill.config.resolve import Overrides, as_mapping, likely_recipe, recipe_options
from potstill.errors import BadInput, require_extra
from potstill.outputs import Output, PathLike
from potstill.pipeline.results import SweepResult
from potstill.run_folder import BEST, JOURNAL, TRIALS, RunFolder
from potstill.store import Store
from potstill.training.recipes import training_recipe


def sweep(
    recipe: PathLike,
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    overrides: Overrides = (),
    device: str | None = None,
) -> SweepResult:
    """Search the ranges under the recipe's `sweep.search`, and write the best recipe. A second call goes on."""
    source, options = Path(recipe), recipe_options({}, device) | {"sweep.trials": trials}
    settings = likely_recipe(source, None, options, overrides).sweep
    if not settings.search:
        raise BadInput(
            f"{source} names nothing to search. Add, for example:\n"
            "sweep:\n  search:\n    student.learning_rate: {low: 1e-5, high: 1e-3, log: true}"
        )
    folder = RunFolder.choose(out, "sweep", source)
    for output in (
        folder.output(BEST),
        folder.output(TRIALS),
        Output(folder.path / JOURNAL, "sweep", signature=b'"op_code"'),
    ):
        output.check()
    require_extra("train", "optuna")
    from potstill.pipeline.search import search

    def with_values(values: dict[str, Any]) -> Recipe:
        return training_recipe(source, None, options, as_mapping(overrides) | values)

    return search(with_values, folder, Store())
