"""A student's backbone fetched and tried, so that what cannot train or ship is refused before any training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.utils.flop_counter import FlopCounterMode

from potstill.artifact import onnx_file
from potstill.config import StudentSettings
from potstill.errors import BadInput, CannotMeasure, first_line
from potstill.export.fp16 import to_fp16
from potstill.export.tracing import TRACING_VERSION, export_fp32
from potstill.models.backbones import Backbone, has_attention
from potstill.models.classifier import InferenceModel, build_classifier
from potstill.models.sources import Source, fetch
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.spec import Head, ModelSpec
from potstill.store import Store, make_key
from potstill.training.features import pretrained_embedder
from potstill.training.partial import check_patch_dropout, freeze_untuned_blocks, training_embedder
from potstill.training.plan import StudentPlan

# Heads do not decide whether a student exports, so one stored trial serves all data.
_TRIAL_HEADS = (Head(name="trial", kind="single", classes=("no", "yes")),)


def plan_student(settings: StudentSettings, source: Source | None = None, *, count_flops: bool = False) -> StudentPlan:
    """Check a student, and fill in its defaults. `source` takes the place of its `backbone`."""
    source = source or fetch(settings.backbone)
    embedder = pretrained_embedder("student", source, settings.architecture)
    backbone = embedder.load_backbone()
    check_patch_dropout("The student", backbone, settings)
    freeze_untuned_blocks(backbone, settings)
    if settings.checkpointing:
        backbone.save_memory()
    if settings.store_activations:
        embedder = training_embedder(embedder, backbone, settings.tuned_blocks)
    defaults = {"size": embedder.size, "learning_rate": settings.learning_rate or backbone.usual_learning_rate}
    flops = _flops(backbone) if count_flops else 0
    return StudentPlan(settings.model_copy(update=defaults), source, embedder, has_attention(backbone), flops)


def _flops(backbone: Backbone) -> int:
    size = backbone.input.size
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        backbone(torch.zeros(1, 3, size, size))
    return max(1, counter.get_total_flops())


def trial_export(plan: StudentPlan, store: Store, heads: Sequence[Head] = _TRIAL_HEADS) -> tuple[Path, ModelSpec]:
    """The store's folder with the untrained student's FP32 and FP16 files. Refuses a student that has none."""
    classifier = build_classifier(plan.source, plan.settings.architecture.of_backbone, heads)
    spec = ModelSpec(input=classifier.backbone.input, heads=tuple(heads))

    def export(folder: Path) -> None:
        fp32 = folder / onnx_file("fp32")
        try:
            export_fp32(InferenceModel(classifier, heads), spec, fp32)
            _run_once(fp32, spec)
        except CannotMeasure as error:
            raise BadInput(f"student.backbone: {plan.title} cannot ship. {error}") from error
        onnx.save(to_fp16(onnx.load(fp32), set()), folder / onnx_file("fp16"))

    return store.entry("candidates", make_key(plan.embedder.key, spec, TRACING_VERSION), export), spec


def _run_once(file: Path, spec: ModelSpec) -> None:
    """With another batch size than the one that was traced."""
    try:
        OnnxCpuRunner(file, "fp32", threads=1).run(np.zeros((3, spec.input.size, spec.input.size, 3), np.uint8))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        cause = first_line(error.__cause__ or error)
        raise CannotMeasure(f"ONNX Runtime cannot run its export ({cause}). Choose another backbone.") from error
