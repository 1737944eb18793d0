"""Recipes and gate policies: validated settings, and the files that hold them."""

from potstill.config.recipe import (
    AugmentSettings,
    BackboneSettings,
    DataSettings,
    ExportSettings,
    ParityLimits,
    Recipe,
    StudentSettings,
    TeacherSettings,
    TrainingSettings,
)

__all__ = [
    "AugmentSettings",
    "BackboneSettings",
    "DataSettings",
    "ExportSettings",
    "ParityLimits",
    "Recipe",
    "StudentSettings",
    "TeacherSettings",
    "TrainingSettings",
]
