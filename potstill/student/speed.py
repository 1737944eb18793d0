"""How fast a candidate would be served. Untrained heads take as long as trained ones, so this needs no training."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from potstill.artifact import onnx_file
from potstill.config import StudentSettings
from potstill.data.images import decode
from potstill.data.parallel import parallel_map
from potstill.errors import CannotMeasure
from potstill.export.trial import open_as_shipped
from potstill.progress import say
from potstill.runtime.loading import load
from potstill.runtime.opening import RuntimeOptions, open_file
from potstill.runtime.runner import Runner
from potstill.runtime.signature import Signature
from potstill.runtime.timing import filled, latency_trial, take_turns, throughput_trial
from potstill.student.planning import trial_export
from potstill.training.plan import Plan, StudentPlan

_TURNS, _LAST_CHECKS = 7, 3
_IMAGES_RUN, _FILES_DECODED = 8, 64
# An estimate from another size of network can be off by about this factor.
_ESTIMATE_ERROR = 1.3
# On a CPU, the file that ships is about twice as fast as PyTorch. That depends on the network and on the processor.
_FILE_SPEED_UP, _GUESS_ERROR = 2, 1.7


@dataclass(frozen=True)
class Speed:
    """How fast a model alone is."""

    images_per_second: float
    latency_ms: float

    def __str__(self) -> str:
        return f"{self.images_per_second:,.0f} images/s, {self.latency_ms:.2f} ms"

    def times(self, factor: float) -> "Speed":
        """This speed, multiplied."""
        return Speed(self.images_per_second * factor, self.latency_ms / factor)

    def meets(self, budget: "Speed") -> bool:
        """Whether it is at least that fast in both respects."""
        return self.images_per_second >= budget.images_per_second and self.latency_ms <= budget.latency_ms


NO_BUDGET = Speed(0, math.inf)


def budget_of(settings: StudentSettings) -> Speed:
    """The least speed that the recipe asks for."""
    return Speed(settings.min_images_per_second or 0, settings.max_latency_ms or math.inf)


def time_runner(runner: Runner, plan: Plan, size: int) -> Speed:
    """The speed of an opened file that takes images of this size.

    Other load on the machine only ever slows a trial down, so the best one counts. A slow moment would otherwise rule
    out the most accurate candidate.
    """
    pixels = plan.data.train.photos.first_pixels(_IMAGES_RUN, size, plan.context.store)
    trials = {
        "latency": partial(latency_trial, runner, pixels[:1]),
        "throughput": partial(throughput_trial, runner, filled(pixels, runner.batch_size)),
    }
    turns = list(islice(take_turns(trials), _TURNS))
    return Speed(max(turn["throughput"] for turn in turns), 1e3 * min(turn["latency"] for turn in turns))


def measure_speed(plan: Plan, student: StudentPlan) -> Speed:
    """Export the untrained student, and time the file that would ship on the runtime that would serve it."""
    store = plan.context.store
    folder, spec = trial_export(student, store)
    if plan.serving_device.type == "cpu":
        pixels = plan.data.train.photos.first_pixels(_IMAGES_RUN, spec.input.size, store)
        runner = open_as_shipped(folder / onnx_file("fp32"), spec, pixels, store, int8=_exports_int8(plan))
    else:
        config = replace(RuntimeOptions(device=str(plan.context.device)).resolve(None), precision="fp16")
        runner = open_file(folder / onnx_file("fp16"), config, Signature.of(spec))
    speed = time_runner(runner, plan, spec.input.size)
    say(f"  {student.title}: {speed} ({runner.setup})")
    return speed


def _guess_from_pytorch(plan: Plan, student: StudentPlan) -> Speed:
    """Only one size of each backbone is timed, since that takes seconds which a short run needs for training."""
    sizes = [other for other in plan.students if other.source.name == student.source.name]
    timed = sizes[len(sizes) // 2]
    throughput = plan.throughput(timed.embedder, plan.serving_device) * timed.flops / student.flops
    return Speed(throughput, 1e3 / throughput).times(_FILE_SPEED_UP)


def missed_budget(plan: Plan, model: Path) -> str | None:
    """How the finished model, opened as `load` opens it, misses the recipe's speed budget. None if it does not."""
    budget = budget_of(plan.recipe.student)
    if budget == NO_BUDGET:
        return None
    predictor = load(model, device=str(plan.serving_device))
    for _ in range(_LAST_CHECKS):
        if (speed := time_runner(predictor.runner, plan, predictor.spec.input.size)).meets(budget):
            return None
    advice = "Run again with a budget that leaves more room."
    if predictor.runner.setup.precision == "fp32" and _exports_int8(plan):
        advice = "Its INT8 file did not pass. With --set export.precisions=fp32, the search allows for that."
    return f"The file that ships misses the speed budget: it has {speed} ({predictor.runner.setup}). {advice}"


def _exports_int8(plan: Plan) -> bool:
    return "int8" in plan.recipe.export.precisions_on(plan.serving_device.type)


class Stopwatch:
    """Times candidates where a decision hangs on it. That takes an export, so it estimates the others."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_hurried = bool(plan.recipe.minutes) and plan.serving_device.type == "cpu"
        """Whether it goes by PyTorch's speeds, and exports only a winner that may miss the recipe's speed budget."""
        self._timed: dict[str, tuple[StudentPlan, Speed]] = {}
        self._decoding: dict[int, float] = {}

    def has_timed(self, student: StudentPlan) -> bool:
        """Whether its speed is measured, and not estimated."""
        return student.embedder.key in self._timed

    def time(self, student: StudentPlan) -> Speed:
        """Its measured speed."""
        if not self.has_timed(student):
            speed = self.plan.context.distributed.broadcast(partial(measure_speed, self.plan, student))
            self._timed[student.embedder.key] = student, speed
        return self._timed[student.embedder.key][1]

    def speed(self, student: StudentPlan) -> Speed:
        """Its speed as measured, or else as estimated."""
        return self._estimate(student)[0]

    def meets(self, student: StudentPlan, budget: Speed) -> bool:
        """Whether it is this fast. An estimate that is close to the budget is timed, unless the run is in a hurry."""
        if budget == NO_BUDGET:
            return True
        if not self._is_close_call(student, budget):
            return self.speed(student).meets(budget)
        if not self.is_hurried:
            return self.time(student).meets(budget)
        # Should it win, it is timed against the recipe's own budget.
        return self.plan.recipe.student.has_budget or self.speed(student).meets(budget)

    def is_settled(self, winner: StudentPlan) -> bool:
        """Whether enough is known about the winner's speed to train it."""
        if self.is_hurried:
            return not self._is_close_call(winner, budget_of(self.plan.recipe.student))
        return self.has_timed(winner)

    def files_per_second(self, student: StudentPlan) -> float:
        """Its speed with decoding, which a CPU does in turn with the model, and a GPU's host beside it."""
        size, model = student.embedder.size, self.speed(student).images_per_second
        if size not in self._decoding:
            self._decoding[size] = self.plan.context.distributed.broadcast(partial(self._decoding_speed, size))
        if self.plan.serving_device.type == "cpu":
            return 1 / (1 / model + 1 / self._decoding[size])
        return min(model, self._decoding[size])

    def require_budget(self) -> None:
        """Raise `CannotMeasure` unless some candidate is within the recipe's speed budget."""
        budget, students = budget_of(self.plan.recipe.student), self.plan.students
        if not any(self.meets(student, budget) for student in students):
            fastest = max((self.speed(student) for student in students), key=lambda speed: speed.images_per_second)
            raise CannotMeasure(
                f"No student meets the speed budget on this machine; the fastest has {fastest}. "
                "Loosen the budget, or list smaller ones under student.candidates."
            )

    def _estimate(self, student: StudentPlan) -> tuple[Speed, float]:
        """Its speed, and the factor by which that may be off."""
        alike = [timed for timed in self._timed.values() if timed[0].is_transformer == student.is_transformer]
        if not alike and self.is_hurried:
            guess = partial(_guess_from_pytorch, self.plan, student)
            return self.plan.context.distributed.broadcast(guess), _GUESS_ERROR
        if self.has_timed(student) or not alike:
            return self.time(student), 1
        nearest, speed = min(alike, key=lambda timed: abs(math.log(timed[0].flops / student.flops)))
        return speed.times(nearest.flops / student.flops), _ESTIMATE_ERROR

    def _is_close_call(self, student: StudentPlan, budget: Speed) -> bool:
        speed, error = self._estimate(student)
        return speed.times(error).meets(budget) and not speed.times(1 / error).meets(budget)

    def _decoding_speed(self, size: int) -> float:
        photos = self.plan.data.train.photos
        paths, started = photos.paths[:_FILES_DECODED], time.perf_counter()
        for _ in parallel_map(lambda path: decode(path, size, photos.pad, photos.white), paths):
            pass
        return len(paths) / (time.perf_counter() - started)
