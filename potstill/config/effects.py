"""Settings that have no effect in their context: refused where the user asked for them, and reset where left over."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from potstill.config.base import Settings
from potstill.config.data import HeadSettings
from potstill.config.models import (
    AUTO,
    DIALS,
    BackboneSettings,
    HeadFitting,
    StudentSettings,
    TeacherSettings,
    TrainingSettings,
)
from potstill.config.recipe import Recipe
from potstill.errors import BadInput

Location = tuple[str | int, ...]
"""The keys and list positions that lead to a setting."""

_HEAD_KEYS = tuple(HeadFitting.model_fields)
_LORA_KEYS = ("lora_rank", "lora_blocks")
_TUNING_KEYS = (
    *(key for key in TrainingSettings.model_fields if key not in _HEAD_KEYS),
    "auxiliary",
    "stages",
    "refit_heads",
    "tune_on_demand",
)
_SEARCH_KEYS = ("candidates", *DIALS)
# These suit one backbone, and mean nothing for the candidates that take its place.
_BACKBONE_KEYS = (*BackboneSettings.model_fields, "learning_rate", "layer_decay")
# In a recipe that a run wrote, these are also those of the candidate that won.
_WINNER_KEYS = ("epochs", "patch_dropout", "tuned_blocks", "store_activations")


class Layer(IntEnum):
    """Where a value comes from. A later layer may change the context of what an earlier one has set."""

    PRESET = 0
    FILE = 1
    OVERRIDES = 2
    SEARCH = 3


@dataclass(frozen=True)
class Provenance:
    """Which layer has set which parts of a recipe."""

    assigned: Sequence[tuple[Layer, Location]]
    searched: Sequence[Location]
    """What a sweep varies, so that a setting may have an effect in some trials only."""
    file_is_resolved: bool
    """The file is one that a run or a sweep wrote. Such a file records all values, and asks for none in particular."""

    def of_value(self, location: Location) -> Layer:
        """The last layer that has set this setting, a part of it, or a section around it."""
        return max((layer for layer, other in self.assigned if _overlap(location, other)), default=Layer.PRESET)

    def of_context(self, locations: Sequence[Location]) -> Layer:
        """The last layer that has a say in any of these settings."""
        if any(_overlap(location, other) for location in locations for other in self.searched):
            return Layer.SEARCH
        return max(map(self.of_value, locations))


@dataclass(frozen=True)
class _Idle:
    """Keys of one section that have no effect, because of the settings in `context`."""

    keys: Collection[str]
    context: Sequence[Location]
    reason: str
    advice: str


def without_idle_settings(recipe: Recipe, provenance: Provenance, origin: str) -> Recipe:
    """The recipe with leftovers of earlier layers reset. Raises `BadInput` for any other setting without an effect."""
    problems: dict[str, str] = {}

    def checked[Section: Settings](section: Section, location: Location, title: str, rules: Iterator[_Idle]) -> Section:
        for idle in rules:
            for key in idle.keys:
                if getattr(section, key) in (None, _default(section, key)):
                    continue
                layer = provenance.of_value((*location, key))
                if layer == Layer.PRESET or layer < provenance.of_context(idle.context):
                    section = section.model_copy(update={key: _reset(section, key)})
                elif layer > Layer.FILE or not provenance.file_is_resolved:
                    problems.setdefault(f"{title}.{key}", f"{idle.reason}. {idle.advice}, or leave out `{key}`.")
        return section

    teachers = [
        checked(teacher, ("teachers", at), f"teachers.{teacher.name}", _idle_in_teacher(teacher, ("teachers", at)))
        for at, teacher in enumerate(recipe.teachers)
    ]
    student = _without_replaced_backbone(recipe.student, provenance)
    student = checked(student, ("student",), "student", _idle_in_student(student))
    recipe = recipe.model_copy(update={"teachers": teachers, "student": student})
    heads = {
        name: checked(rule, ("heads", name), f"heads.{name}", _idle_in_head(rule, name, recipe))
        for name, rule in recipe.heads.items()
    }
    if problems:
        raise BadInput("\n".join(f"{origin}: {key} has no effect {advice}" for key, advice in problems.items()))
    return recipe.model_copy(update={"heads": heads})


def _without_replaced_backbone(student: StudentSettings, provenance: Provenance) -> StudentSettings:
    """A search takes the place of a backbone that an earlier layer has named, and of the keys that came with that."""

    def layer(key: str) -> Layer:
        return provenance.of_value(("student", key))

    asking = [layer(key) for key in _SEARCH_KEYS if getattr(student, key) not in (None, [])]
    if student.backbone == AUTO:
        replaced = Layer(max(Layer.PRESET, layer("backbone") - 1))
    elif asking and layer("backbone") < max(asking):
        replaced = layer("backbone")
    else:
        return student
    keys = (*_BACKBONE_KEYS, *_WINNER_KEYS) if provenance.file_is_resolved else _BACKBONE_KEYS
    defaults = StudentSettings()
    return student.model_copy(update={key: getattr(defaults, key) for key in keys if layer(key) <= replaced})


def _idle_in_teacher(teacher: TeacherSettings, location: Location) -> Iterator[_Idle]:
    mode = [(*location, "mode")]
    in_this_mode = f"on a {teacher.mode} teacher"
    if "mode" not in teacher.model_fields_set:
        in_this_mode = "on a teacher without `mode`, which is frozen"
    if teacher.mode != "lora":
        yield _Idle(_LORA_KEYS, mode, in_this_mode, "Set `mode: lora`")
    if not teacher.tuned:
        yield _Idle(_TUNING_KEYS, mode, in_this_mode, "Set `mode` to lora or full")
    if teacher.mode in ("zero_shot", "ready"):
        yield _Idle(_HEAD_KEYS, mode, in_this_mode, "Set `mode` to frozen, lora or full")
    if teacher.mode == "ready":
        yield _Idle(("blocks", "pooling", "text_start"), mode, in_this_mode, "Set `mode` to frozen, lora or full")
    if teacher.mode == "lora" and teacher.lora_blocks not in (None, teacher.tuned_blocks):
        context = [*mode, (*location, "lora_blocks")]
        yield _Idle(["tuned_blocks"], context, f"beside `lora_blocks: {teacher.lora_blocks}`", "Change `lora_blocks`")
    if not teacher.store_activations:
        context = [(*location, "store_activations")]
        yield _Idle(["views"], context, "on a teacher that trains on fresh views", "Set `store_activations: true`")
    yield from _idle_in_loss(teacher, location)


def _idle_in_student(student: StudentSettings) -> Iterator[_Idle]:
    if student.online:
        reason = "with `online`, which stores no views"
        yield _Idle(("views", "view_minutes"), [("student", "online")], reason, "Turn off `online`")
    elif student.view_minutes:
        reason = "beside `view_minutes`, which sets the number of views"
        yield _Idle(["views"], [("student", "view_minutes")], reason, "Leave out `view_minutes`")
    if not student.is_searched:
        context = [("student", key) for key in ("backbone", *_SEARCH_KEYS)]
        advice = "Set `backbone: auto` or list `candidates`"
        yield _Idle(["finalists"], context, "without students to choose from", advice)
    if not student.control_rates:
        yield _Idle(["control_same_steps"], [("student", "control_rates")], "without a control", "Set `control_rates`")
    if not student.alpha:
        yield _Idle(["temperature"], [("student", "alpha")], "with `alpha: 0`", "Raise `alpha`")
    yield from _idle_in_loss(student, ("student",))


def _idle_in_loss(settings: HeadFitting, location: Location) -> Iterator[_Idle]:
    if not settings.transport_weight:
        context = [(*location, "transport_weight")]
        yield _Idle(["transport_blur"], context, "without the transport loss", "Set `transport_weight` above 0")


def _idle_in_head(rule: HeadSettings, name: str, recipe: Recipe) -> Iterator[_Idle]:
    if not recipe.student.unfamiliar_share:
        reason, advice = "when no photo is flagged", "Set `student.unfamiliar_share` above 0"
        yield _Idle(["withhold_unfamiliar"], [("student", "unfamiliar_share")], reason, advice)
    if not any(settings.transport_weight for settings in (*recipe.teachers, recipe.student)):
        context: list[Location] = [("student", "transport_weight")]
        context += [("teachers", at, key) for at in range(len(recipe.teachers)) for key in ("mode", "transport_weight")]
        advice = "Set `transport_weight` on a teacher or the student"
        yield _Idle(("costs", "cost_file"), context, "without the transport loss", advice)
    elif rule.cost_file:
        yield _Idle(["costs"], [("heads", name, "cost_file")], "beside `cost_file`", "Leave out `cost_file`")


def _default(section: Settings, key: str) -> Any:
    return type(section).model_fields[key].get_default()


def _reset(section: Settings, key: str) -> Any:
    if key == "auxiliary":
        # A head that no teacher lists would become a main head, and the student would gain an output.
        return [task for task in getattr(section, key) if task.head]
    # Through the schema, so that the default 0 becomes the 0.0 that a store key expects.
    return getattr(type(section).model_validate(section.model_dump(include={"backbone"})), key)


def _overlap(first: Location, second: Location) -> bool:
    """Whether both are one setting, or one lies within the other."""
    return first[: len(second)] == second[: len(first)]
