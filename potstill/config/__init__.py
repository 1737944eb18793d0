"""Recipes and gate policies: validated settings, and the files that hold them."""

from potstill.config.data import DataSettings, HeadSettings, TableSettings
from potstill.config.models import (
    AugmentSettings,
    BackboneSettings,
    HeadFitting,
    StudentSettings,
    TeacherSettings,
    TrainingSettings,
)
from potstill.config.recipe import ExportSettings, ParityLimits, Recipe

__all__ = [
    "AugmentSettings",
    "BackboneSettings",
    "DataSettings",
    "ExportSettings",
    "HeadFitting",
    "HeadSettings",
    "ParityLimits",
    "Recipe",
    "StudentSettings",
    "TableSettings",
    "TeacherSettings",
    "TrainingSettings",
]
