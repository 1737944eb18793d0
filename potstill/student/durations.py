"""How long the work on a student will take here, from a few small batches. For dry runs, and for `minutes`."""

import time
from dataclasses import dataclass, replace

from potstill.student.heads import MOST_IMAGES_FOR_HEADS, enough_for_heads
from potstill.training.partial import freeze_untuned_blocks
from potstill.training.plan import Plan, StudentPlan
from potstill.training.throughput import forward_throughput, training_throughput
from potstill.training.timing_batch import small_batch, with_small_batch

EXPORT_SECONDS = 25.0
"""About what it takes to trace and convert one small network. That is mostly Python, on one core."""
FINISHING_SECONDS = 30.0
"""The same for the student that ships, with the timing of its files and the report."""
# Calibration, the fitting of an embedding and INT8's parity each go over some hundred training images.
_FURTHER_IMAGES = 1000
# The finished student is run in PyTorch and in each of its files, of which the INT8 one is quick.
_PASSES_OVER_HELD_OUT = 3.5
# Of 12. The others hold few of a convolutional network's weights, but work on its largest feature maps.
_TUNED_BLOCKS_IN_A_HURRY = 8
# Of a training step's time, about this much is then left. A brief timing is too noisy to find that ratio.
_TIME_LEFT_IN_A_HURRY = 0.7

_Kind = tuple[bool, int | None, float | None]


@dataclass(frozen=True)
class PerImage:
    """Seconds for one image."""

    forward: float
    training: float


class Durations:
    """Estimates for the students of one plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._timed: dict[tuple[str, _Kind], PerImage] = {}

    def measure(self, student: StudentPlan) -> None:
        """Time this student itself, so that its durations are no longer scaled from another's."""
        if _key(student) not in self._timed:
            self._timed[_key(student)] = self.plan.context.distributed.broadcast(lambda: self._time(student))

    def tuned_in_part(self, student: StudentPlan) -> StudentPlan:
        """This convolutional student without the tuning of its first blocks. Its durations follow from the whole's."""
        self.measure(student)
        settings = student.settings.model_copy(update={"tuned_blocks": _TUNED_BLOCKS_IN_A_HURRY})
        in_part, whole = replace(student, settings=settings), self.per_image(student)
        self._timed[_key(in_part)] = replace(whole, training=_TIME_LEFT_IN_A_HURRY * whole.training)
        return in_part

    def per_image(self, student: StudentPlan) -> PerImage:
        """Unless the student has been measured, this is scaled by arithmetic from the middle candidate of its kind."""
        alike = [other for other in self.plan.students if _kind(other) == _kind(student)]
        model = student if _key(student) in self._timed else alike[len(alike) // 2]
        self.measure(model)
        seconds, factor = self._timed[_key(model)], student.flops / model.flops if model.flops else 1
        return PerImage(factor * seconds.forward, factor * seconds.training)

    def trial(self, student: StudentPlan, epochs: int, learned: int, judged: int) -> float:
        """A trial on this many images. With 0 epochs it fits heads alone, free for a teacher's own backbone."""
        seconds = self.per_image(student)
        if epochs:
            return epochs * learned * seconds.training + judged * seconds.forward
        is_stored = any(teacher.embedder.key == student.embedder.key for teacher in self.plan.teachers)
        return 0 if is_stored else (learned + judged) * seconds.forward

    def training(self, student: StudentPlan, epochs: int, images: int) -> float:
        """One training on this many images, with its starting heads and its validation."""
        if not epochs:
            return 0
        seconds, val = self.per_image(student), len(self.plan.data.val)
        from_search = enough_for_heads(self.plan.student_train.heads) if student.flops else 0
        starting = max(0, min(images, MOST_IMAGES_FOR_HEADS) - from_search)
        if student.embedder.frozen_prefix:
            starting = images * (1 + student.settings.views)
        return epochs * images * seconds.training + (starting + (epochs + 1) * val) * seconds.forward

    def control(self, student: StudentPlan, epochs: int) -> float:
        """All controls, each with its scoring."""
        data, forward = self.plan.data, self.per_image(student).forward
        one = self.training(student, epochs, len(data.train)) + len(data.catalog) * forward
        return len(student.settings.control_rates) * one

    def finishing(self, student: StudentPlan) -> float:
        """From the trained student to the end of the run."""
        data = self.plan.data
        images = _PASSES_OVER_HELD_OUT * (len(data.val) + len(data.test)) + min(_FURTHER_IMAGES, 2 * len(data.train))
        return FINISHING_SECONDS + images * self.per_image(student).forward

    def _time(self, student: StudentPlan) -> PerImage:
        context, embedder = self.plan.context, student.embedder
        backbone = embedder.load_backbone()
        freeze_untuned_blocks(backbone, student.settings)
        forward = forward_throughput(embedder, self.plan.data.train.photos, context, small_batch(context))
        training = training_throughput(backbone, embedder, with_small_batch(student.settings, context), context)
        processes = context.distributed.world_size
        return PerImage(1 / (processes * forward), 1 / (processes * training))


def _key(student: StudentPlan) -> tuple[str, _Kind]:
    return student.embedder.key, _kind(student)


def _kind(student: StudentPlan) -> _Kind:
    """Students of one kind take time in proportion to their arithmetic."""
    return student.is_transformer, student.settings.tuned_blocks, student.settings.patch_dropout


def seconds_left(plan: Plan) -> float:
    """Until the run's deadline."""
    deadline = plan.deadline
    if deadline is None:
        return float("inf")
    return plan.context.distributed.broadcast(lambda: deadline - time.monotonic())
