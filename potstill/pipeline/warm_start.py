"""`start_from`: the recipe keys with which a run goes on from a finished model."""

from collections.abc import Mapping
from typing import Any

from potstill.artifact import Artifact
from potstill.config.resolve import Overrides, RecipeSource, as_mapping, likely_recipe
from potstill.errors import BadInput
from potstill.outputs import PathLike

TEACHER_NAME = "previous"
_EPOCHS = 2
# The search has found these to suit the model's backbone.
_TUNING_KEYS = (
    "learning_rate",
    "layer_decay",
    "patch_dropout",
    "tuned_blocks",
    "store_activations",
    "update_batch_norm",
)


def starting_from(
    model: PathLike | None, source: RecipeSource, preset: str | None, options: Mapping[str, Any], overrides: Overrides
) -> Overrides:
    """The user's overrides, behind those that make the model the student's first weights and its teacher."""
    if model is None:
        return overrides
    if "student" in options:
        raise BadInput("`start_from` and `student` both name the student. Leave out one of them.")
    artifact, given = Artifact.open(model), as_mapping(overrides)
    artifact.require_network("be trained further")
    manifest, folder = artifact.manifest, str(artifact.folder)
    earlier = manifest.recipe["student"]
    student = {key: earlier[key] for key in _TUNING_KEYS if key in earlier} | manifest.architecture.model_dump()
    student |= {"backbone": folder, "candidates": [], "epochs": min(_EPOCHS, earlier["epochs"])}
    student |= {"control_rates": [], "views": 0, "view_minutes": None}

    # Heads that only the replaced teachers were to learn must not become the student's.
    recipe = likely_recipe(source, preset, options, {k: v for k, v in given.items() if not k.startswith("teachers.")})
    if not recipe.student.heads and any(task.head for teacher in recipe.teachers for task in teacher.auxiliary):
        student["heads"] = [head.name for head in manifest.spec.heads]
    teacher = {"name": TEACHER_NAME, "backbone": folder} | manifest.architecture.of_backbone.model_dump()
    teachers = [*options.get("teachers", ()), teacher]
    keys = {"teachers": teachers, "data.pad": recipe.data.pad or manifest.spec.input.pad, "report.learning_curve": []}
    return keys | {f"student.{key}": value for key, value in student.items()} | given
