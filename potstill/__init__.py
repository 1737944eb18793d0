"""Turn labelled photos into one small, fast, checked image classifier."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from potstill.errors import BadInput, CannotMeasure, CheckFailed, PotstillError, UnreadableImage

__version__ = "0.3.0"

# These libraries read their switches when first imported, and report to their makers unless told not to.
_TELEMETRY_OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}
for _name, _value in _TELEMETRY_OFF.items():
    os.environ.setdefault(_name, _value)

if TYPE_CHECKING:
    from potstill.benchmarks.bench import bench
    from potstill.benchmarks.evaluate import evaluate
    from potstill.benchmarks.gate.gating import gate
    from potstill.benchmarks.profile import profile
    from potstill.benchmarks.results import BenchResult, EvaluateResult, GateResult, ProfileResult
    from potstill.config.recipe import Recipe
    from potstill.export.existing_model import export_model
    from potstill.export.registering import register
    from potstill.export.results import ExportResult, RegisterResult
    from potstill.export.student import ExportedModel, export_student
    from potstill.importing.model import import_model
    from potstill.importing.results import ImportResult
    from potstill.labelling.audit import audit
    from potstill.labelling.label import label
    from potstill.labelling.results import AuditResult, LabelResult
    from potstill.models.custom import Network
    from potstill.pipeline.preparing import prepare
    from potstill.pipeline.results import DryRun, RunSummary, SweepResult
    from potstill.pipeline.run import demo, run
    from potstill.pipeline.scoreboard import score_models
    from potstill.pipeline.sweep import sweep
    from potstill.runtime.cluster.job import predict_on_ray
    from potstill.runtime.cluster.results import ClusterResult
    from potstill.runtime.loading import load
    from potstill.runtime.predictor import Predictor
    from potstill.server.running import serve
    from potstill.student.distill import Student, distill
    from potstill.teachers.ensemble import Ensemble
    from potstill.teachers.selection import build_ensemble
    from potstill.teachers.teacher import Teacher
    from potstill.teachers.training import train_teachers
    from potstill.tours.results import TourResult
    from potstill.tours.tour import tour
    from potstill.training.customisation import TrainingStep
    from potstill.training.plan import Plan
    from potstill.training.results import ResultRow
    from potstill.training.trained import TrainedModel


_HOMES = {
    "run": "pipeline.run",
    "demo": "pipeline.run",
    "prepare": "pipeline.preparing",
    "train_teachers": "teachers.training",
    "build_ensemble": "teachers.selection",
    "distill": "student.distill",
    "export_student": "export.student",
    "score_models": "pipeline.scoreboard",
    "sweep": "pipeline.sweep",
    "load": "runtime.loading",
    "predict_on_ray": "runtime.cluster.job",
    "evaluate": "benchmarks.evaluate",
    "import_model": "importing.model",
    "export_model": "export.existing_model",
    "register": "export.registering",
    "bench": "benchmarks.bench",
    "profile": "benchmarks.profile",
    "gate": "benchmarks.gate.gating",
    "audit": "labelling.audit",
    "label": "labelling.label",
    "tour": "tours.tour",
    "serve": "server.running",
    "Recipe": "config.recipe",
    "Network": "models.custom",
    "TrainingStep": "training.customisation",
    "Plan": "training.plan",
    "Teacher": "teachers.teacher",
    "Ensemble": "teachers.ensemble",
    "Student": "student.distill",
    "TrainedModel": "training.trained",
    "ExportedModel": "export.student",
    "Predictor": "runtime.predictor",
    "RunSummary": "pipeline.results",
    "DryRun": "pipeline.results",
    "SweepResult": "pipeline.results",
    "ResultRow": "training.results",
    "ImportResult": "importing.results",
    "ExportResult": "export.results",
    "RegisterResult": "export.results",
    "ClusterResult": "runtime.cluster.results",
    "EvaluateResult": "benchmarks.results",
    "GateResult": "benchmarks.results",
    "BenchResult": "benchmarks.results",
    "ProfileResult": "benchmarks.results",
    "AuditResult": "labelling.results",
    "LabelResult": "labelling.results",
    "TourResult": "tours.results",
}
"""The module of each name that is imported on first use, so that `predict` never pays for what training needs."""

__all__ = [
    "AuditResult",
    "BadInput",
    "BenchResult",
    "CannotMeasure",
    "CheckFailed",
    "ClusterResult",
    "DryRun",
    "Ensemble",
    "EvaluateResult",
    "ExportResult",
    "ExportedModel",
    "GateResult",
    "ImportResult",
    "LabelResult",
    "Network",
    "Plan",
    "PotstillError",
    "Predictor",
    "ProfileResult",
    "Recipe",
    "RegisterResult",
    "ResultRow",
    "RunSummary",
    "Student",
    "SweepResult",
    "Teacher",
    "TourResult",
    "TrainedModel",
    "TrainingStep",
    "UnreadableImage",
    "audit",
    "bench",
    "build_ensemble",
    "demo",
    "distill",
    "evaluate",
    "export_model",
    "export_student",
    "gate",
    "import_model",
    "label",
    "load",
    "predict_on_ray",
    "prepare",
    "profile",
    "register",
    "run",
    "score_models",
    "serve",
    "sweep",
    "tour",
    "train_teachers",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'potstill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"potstill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
