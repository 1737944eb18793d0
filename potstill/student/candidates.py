"""Choosing the students to train: those that can be exported, and of several the strongest that are fast enough."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from potstill.artifact import onnx_file
from potstill.config import StudentSettings
from potstill.config.models import Candidate
from potstill.config.resolve import packaged_settings
from potstill.data.catalog import Catalog
from potstill.errors import BadInput, CannotMeasure
from potstill.export.fp16 import to_fp16
from potstill.export.tracing import TRACING_VERSION, export_fp32
from potstill.models.blocks import find_blocks
from potstill.models.classifier import Classifier, Heads, InferenceModel
from potstill.models.sources import fetch
from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.opening import RuntimeOptions, open_file
from potstill.runtime.signature import Signature
from potstill.runtime.timing import latency_trial, median_throughputs
from potstill.spec import Head, ModelSpec
from potstill.store import Store, make_key
from potstill.student.training import StudentPlan, plan_student, untuned_loss
from potstill.training.features import RunContext, pretrained_backbone

_LATENCY_TURNS = 5
# Heads do not decide whether a student exports, so one stored trial serves all data.
_TRIAL_HEADS = (Head(name="trial", kind="single", classes=("no", "yes")),)


@dataclass(frozen=True)
class Speed:
    """Of the model alone, as `predict` would run it here."""

    images_per_second: float
    latency_ms: float

    def __str__(self) -> str:
        return f"{self.images_per_second:,.0f} images/s, {self.latency_ms:.2f} ms"

    def meets(self, settings: StudentSettings) -> bool:
        quick = self.latency_ms <= (settings.max_latency_ms or np.inf)
        return quick and self.images_per_second >= (settings.min_images_per_second or 0)


@dataclass(frozen=True)
class Finalist:
    plan: StudentPlan
    speed: Speed | None = None


def choose_students(settings: StudentSettings, train: Catalog, val: Catalog, context: RunContext) -> list[Finalist]:
    """Each finalist's settings name it alone, so that a recipe made from them repeats the run on any machine."""
    usual = [Candidate(**values) for values in packaged_settings("candidates")["candidates"]]
    if not (settings.candidates or settings.min_images_per_second or settings.max_latency_ms):
        plan = plan_student(settings)
        # The packaged candidates are known to export, which spares the usual run some seconds.
        if settings.backbone not in {candidate.backbone for candidate in usual}:
            _trial_export(plan, _TRIAL_HEADS, context.store)
        return [Finalist(plan)]
    plans = [_plan_candidate(settings, candidate) for candidate in settings.candidates or usual]
    timed = []
    for plan in plans:
        timed.append(speed := context.distributed.broadcast(partial(_time, plan, train, context)))
        say(f"  {plan.title}: {speed}{'' if speed.meets(settings) else ', too slow'}")
    fitting = [Finalist(plan, speed) for plan, speed in zip(plans, timed, strict=True) if speed.meets(settings)]
    if not fitting:
        fastest = max(timed, key=lambda speed: speed.images_per_second)
        raise CannotMeasure(
            f"No student meets the speed budget on this machine; the fastest has {fastest}. "
            "Loosen the budget, or list smaller ones under student.candidates."
        )
    if len(fitting) > settings.finalists:
        losses = [untuned_loss(finalist.plan, train, val, context) for finalist in fitting]
        fitting = [fitting[at] for at in context.distributed.broadcast(lambda: np.argsort(losses, kind="stable"))]
    return fitting[: settings.finalists]


def _plan_candidate(settings: StudentSettings, candidate: Candidate) -> StudentPlan:
    """The student with this backbone and no budget. One that is no stack of blocks is tuned whole, from pixels."""
    kept = settings.model_dump(exclude={"candidates", "min_images_per_second", "max_latency_ms", "finalists"})
    settings = StudentSettings(**kept | candidate.model_dump())
    in_parts = settings.tuned_blocks or settings.store_activations
    if in_parts and not find_blocks(pretrained_backbone(fetch(settings.backbone), settings))[1]:
        settings = settings.model_copy(update={"tuned_blocks": None, "store_activations": False})
    return plan_student(settings)


def _trial_export(plan: StudentPlan, heads: tuple[Head, ...], store: Store) -> tuple[Path, ModelSpec]:
    """The store's folder with the untrained student's FP32 and FP16 files. Refuses a student that has none."""
    backbone = plan.backbone()
    spec = ModelSpec(input=backbone.input, heads=heads)

    def export(folder: Path) -> None:
        fp32 = folder / onnx_file("fp32")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            served = InferenceModel(Classifier(backbone, Heads(heads, backbone.width)), heads)
        try:
            export_fp32(served, spec, fp32)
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
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CannotMeasure(f"ONNX Runtime cannot run its export ({cause}). Choose another backbone.") from error


def _time(plan: StudentPlan, train: Catalog, context: RunContext) -> Speed:
    """Untrained heads take as long as trained ones."""
    folder, spec = _trial_export(plan, train.heads, context.store)
    setup = RuntimeOptions(device="cpu" if context.device.type == "cpu" else None).resolve(None)
    setup = replace(setup, precision="fp32" if setup.device == "cpu" else "fp16")
    runner = open_file(folder / onnx_file(setup.precision), setup, Signature.of(spec))
    pixels = train.photos.first_pixels(runner.batch_size, spec.input.size, context.store)
    latency = np.median([latency_trial(runner, pixels[:1]) for _ in range(_LATENCY_TURNS)])
    return Speed(median_throughputs({"": runner}, pixels)[""], 1e3 * float(latency))
