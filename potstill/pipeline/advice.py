"""The commands and the next step that a run's summary offers."""

import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potstill.config import Recipe
from potstill.pipeline.results import RunSummary
from potstill.run_folder import RECIPE

# Gaps below this are not worth another run.
_WORTH_A_RUN = 0.01
_UNLABELLED_PER_LABELLED = 4


def command_for(out: Path, overrides: Mapping[str, Any]) -> str:
    """The command that repeats the run in `out` with these keys changed, in a folder beside it."""
    words = ["potstill", "run", str(out / RECIPE), "--out", f"{out}-other"]
    for key, value in overrides.items():
        words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join(words)


def next_step(summary: RunSummary, recipe: Recipe) -> str:
    """What is most likely to give a better model, going by where this one loses. `recipe` is the run's own."""
    behind = max(gap["value"] for gap in summary["lost_to_ensemble"].values())
    images = summary["data"]["images"]
    if behind > _WORTH_A_RUN:
        lead = f"The teachers know more than the student has learned: they are {100 * behind:.1f} points ahead."
        if recipe.minutes:
            return f"{lead} Give the run more --minutes."
        if not recipe.student.is_searched:
            return f"{lead} Let the run search for a better one, with --set student.backbone=auto."
        if images["unlabelled"] < _UNLABELLED_PER_LABELLED * images["train"]:
            beside = f" to the {images['unlabelled']:,} that it has" if images["unlabelled"] else ""
            return f"{lead} Photos without labels narrow that gap: add some{beside}, with --unlabelled FOLDER."
        return f"{lead} A larger, slower student can close that gap: add --set student.max_drop={_WORTH_A_RUN}."

    ensemble = next(row for row in summary["results"] if row["role"] == "ensemble")
    if min(score["value"] for score in ensemble["heads"].values()) >= 1 - 2 * _WORTH_A_RUN:
        return f"Little accuracy is left to gain. {_for_more_speed(summary)}"
    lead = "The model is about as good as its teachers, so only better teachers can improve it."
    for *_, fewer, all_labels in (curve for curve in summary["learning_curve"].values() if len(curve) > 1):
        if (gain := fewer["error"] - all_labels["error"]) > _WORTH_A_RUN:
            step = f"going from {fewer['images']:,} to {all_labels['images']:,}"
            return f"{lead} Label more photos: {step} gained them {100 * gain:.1f} points."
    stronger = "give the run more --minutes" if recipe.minutes else "add a larger teacher"
    return f"{lead} Look for wrong labels with `potstill audit`, or {stronger}."


def _for_more_speed(summary: RunSummary) -> str:
    frontier = [row for row in summary["search"]["candidates"] if row["on_frontier"]] if "search" in summary else []
    chosen = next((at for at, row in enumerate(frontier) if row["chosen"]), 0)
    if not chosen:
        return "Guard it in CI with `potstill gate`."
    faster = frontier[chosen - 1]
    max_drop = math.ceil(100 * (faster["drop"] + faster["error"])) / 100
    return f"For more speed, accept a larger drop: --set student.max_drop={max_drop:g} admits {faster['name']}."
