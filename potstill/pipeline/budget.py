"""Choosing the students to train: time each candidate on this machine, and keep the strongest that are fast enough."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from potstill.artifact import onnx_file
from potstill.benchmarks.timing import latency_trial, median_throughputs
from potstill.config import StudentSettings
from potstill.config.models import Candidate
from potstill.config.resolve import packaged_settings
from potstill.data.catalog import Catalog
from potstill.errors import CannotMeasure
from potstill.export.fp16 import to_fp16
from potstill.export.tracing import TRACING_VERSION, export_fp32
from potstill.modeling.classifier import Classifier, Heads, Served
from potstill.modeling.features import Workbench
from potstill.pipeline.backends import Request, open_file
from potstill.progress import say
from potstill.runtime.signature import Signature
from potstill.spec import ModelSpec
from potstill.store import make_key
from potstill.student.training import StudentPlan, plan_student, untuned_loss

_LATENCY_TURNS = 5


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


def choose_students(settings: StudentSettings, train: Catalog, val: Catalog, bench: Workbench) -> list[Finalist]:
    """Each finalist's settings name it alone, so that a recipe made from them repeats the run on any machine."""
    alone = settings.model_copy(update={"candidates": [], "min_images_per_second": None, "max_latency_ms": None})
    if alone == settings:
        return [Finalist(plan_student(settings))]
    candidates = settings.candidates or [
        Candidate(**values) for values in packaged_settings("candidates")["candidates"]
    ]
    plans = [plan_student(alone.model_copy(update=candidate.model_dump())) for candidate in candidates]
    timed = []
    for plan in plans:
        timed.append(speed := bench.team.from_leader(partial(_time, plan, train, bench)))
        say(f"  {plan.title}: {speed}{'' if speed.meets(settings) else ', too slow'}")
    fitting = [Finalist(plan, speed) for plan, speed in zip(plans, timed, strict=True) if speed.meets(settings)]
    if not fitting:
        fastest = max(timed, key=lambda speed: speed.images_per_second)
        raise CannotMeasure(
            f"No student meets the speed budget on this machine; the fastest has {fastest}. "
            "Loosen the budget, or list smaller ones under student.candidates."
        )
    if len(fitting) > settings.finalists:
        losses = [untuned_loss(finalist.plan, train, val, bench) for finalist in fitting]
        fitting = [fitting[at] for at in bench.team.from_leader(lambda: np.argsort(losses, kind="stable"))]
    return fitting[: settings.finalists]


def _time(plan: StudentPlan, train: Catalog, bench: Workbench) -> Speed:
    """Untrained heads take as long as trained ones."""
    backbone = plan.backbone()
    spec = ModelSpec(input=backbone.input, heads=train.heads)

    def export(folder: Path) -> None:
        torch.manual_seed(0)
        served = Served(Classifier(backbone, Heads(spec.heads, backbone.width)), spec.heads)
        export_fp32(served, spec, folder / onnx_file("fp32"))
        onnx.save(to_fp16(onnx.load(folder / onnx_file("fp32")), set()), folder / onnx_file("fp16"))

    folder = bench.store.entry("candidates", make_key(plan.embedder.key, spec, TRACING_VERSION), export)
    setup = Request(device="cpu" if bench.device.type == "cpu" else None).resolve(None)
    setup = replace(setup, precision="fp32" if setup.device == "cpu" else "fp16")
    runner = open_file(folder / onnx_file(setup.precision), setup, Signature.of(spec))
    pixels = train.photos.first_pixels(runner.batch_size, spec.input.size, bench.store)
    latency = np.median([latency_trial(runner, pixels[:1]) for _ in range(_LATENCY_TURNS)])
    return Speed(median_throughputs({"": runner}, pixels)[""], 1e3 * float(latency))
