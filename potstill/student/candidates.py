"""Choosing the students to train: of several candidates, the strongest that are fast enough."""

from dataclasses import replace
from functools import partial

import numpy as np

from potstill.artifact import onnx_file
from potstill.config import StudentSettings
from potstill.config.models import Candidate
from potstill.config.resolve import packaged_settings
from potstill.data.catalog import Catalog
from potstill.errors import BadInput, CannotMeasure
from potstill.evaluation.calibration import calibrated_loss
from potstill.models.blocks import find_blocks
from potstill.models.sources import Source, fetch
from potstill.progress import say
from potstill.runtime.opening import RuntimeOptions, open_file
from potstill.runtime.signature import Signature
from potstill.runtime.timing import latency_trial, median_throughputs
from potstill.student.planning import plan_student, trial_export
from potstill.training.context import RunContext
from potstill.training.plan import Speed, StudentPlan
from potstill.training.probes import fit_probe

_LATENCY_TURNS = 5


def choose_students(
    settings: StudentSettings, train: Catalog, val: Catalog, context: RunContext, source: Source | None = None
) -> list[StudentPlan]:
    """The one student that the settings name, or the finalists among their candidates, each with no budget left."""
    packaged = [Candidate(**values) for values in packaged_settings("candidates")["candidates"]]
    if not (settings.candidates or settings.min_images_per_second or settings.max_latency_ms):
        plan = plan_student(settings, source)
        # The packaged candidates are known to export, which spares the usual run some seconds.
        if settings.backbone not in {candidate.backbone for candidate in packaged}:
            trial_export(plan, context.store)
        return [plan]
    if source is not None:
        raise BadInput("A speed budget or `candidates` would choose another student than yours. Leave them out.")

    plans = [_plan_candidate(settings, candidate) for candidate in settings.candidates or packaged]
    speeds, fast_enough = [], []
    for plan in plans:
        speed = context.distributed.broadcast(partial(measure_speed, plan, train, context))
        speeds.append(speed)
        if _is_within_budget(speed, settings):
            fast_enough.append(replace(plan, speed=speed))
            say(f"  {plan.title}: {speed}")
        else:
            say(f"  {plan.title}: {speed}, too slow")
    if not fast_enough:
        fastest = max(speeds, key=lambda speed: speed.images_per_second)
        raise CannotMeasure(
            f"No student meets the speed budget on this machine; the fastest has {fastest}. "
            "Loosen the budget, or list smaller ones under student.candidates."
        )
    if len(fast_enough) <= settings.finalists:
        return fast_enough
    losses = [untuned_loss(plan, train, val, context) for plan in fast_enough]
    ranking = context.distributed.broadcast(lambda: np.argsort(losses, kind="stable"))
    return [fast_enough[index] for index in ranking[: settings.finalists]]


def measure_speed(plan: StudentPlan, train: Catalog, context: RunContext) -> Speed:
    """Time the student before it is trained: untrained heads take as long as trained ones."""
    folder, spec = trial_export(plan, context.store, train.heads)
    config = RuntimeOptions(device="cpu" if context.device.type == "cpu" else None).resolve(None)
    config = replace(config, precision="fp32" if config.device == "cpu" else "fp16")
    runner = open_file(folder / onnx_file(config.precision), config, Signature.of(spec))
    pixels = train.photos.first_pixels(runner.batch_size, spec.input.size, context.store)
    latency = np.median([latency_trial(runner, pixels[:1]) for _ in range(_LATENCY_TURNS)])
    return Speed(median_throughputs({"": runner}, pixels)[""], 1e3 * float(latency))


def untuned_loss(plan: StudentPlan, train: Catalog, val: Catalog, context: RunContext) -> float:
    """The validation loss of heads on the pretrained backbone: a cheap guide to how well it will train."""
    embedder = plan.embedder.from_pixels()
    heads = fit_probe(embedder, train, val, plan.settings, context).heads
    return calibrated_loss(val.heads, embedder.logits(heads, val.photos, context), val.targets, context.uneven)


def _is_within_budget(speed: Speed, settings: StudentSettings) -> bool:
    is_quick = speed.latency_ms <= (settings.max_latency_ms or np.inf)
    return is_quick and speed.images_per_second >= (settings.min_images_per_second or 0)


def _plan_candidate(settings: StudentSettings, candidate: Candidate) -> StudentPlan:
    """The student with this backbone and no budget. One that is no stack of blocks is tuned whole, from pixels."""
    kept = settings.model_dump(exclude={"candidates", "min_images_per_second", "max_latency_ms", "finalists"})
    settings = StudentSettings(**kept | candidate.model_dump())
    is_tuned_in_parts = settings.tuned_blocks or settings.store_activations
    if is_tuned_in_parts and not find_blocks(fetch(settings.backbone).backbone(settings.architecture)).blocks:
        settings = settings.model_copy(update={"tuned_blocks": None, "store_activations": False})
    return plan_student(settings)
