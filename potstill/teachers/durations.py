"""How long a teacher will take here, from a few small batches. For dry runs, and for `minutes`."""

from potstill.teachers.planning import make_trainable
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.plan import TeacherPlan
from potstill.training.run_data import RunData
from potstill.training.throughput import forward_throughput, training_throughput
from potstill.training.timing_batch import small_batch, with_small_batch


def teacher_seconds(teacher: TeacherPlan, images: int, seeds: int, data: RunData, context: RunContext) -> float:
    """The time to make the teacher with each seed, and to run it on this many images."""
    settings, embedder = teacher.settings, teacher.training_embedder

    def pass_seconds(network: Embedder, count: int) -> float:
        return count / forward_throughput(network, data.train.photos, context, small_batch(context))

    if not settings.tuned:
        return pass_seconds(embedder, images)
    labelled = len(data.train) + len(data.val)
    staged = sum(stage.epochs * len(catalog) for stage, catalog in zip(settings.stages, teacher.stages, strict=True))
    backbone = teacher.embedder.load_backbone()
    make_trainable(teacher, backbone)
    throughput = training_throughput(backbone, embedder, with_small_batch(settings, context), context)
    seconds = seeds * (settings.epochs * len(data.train) + staged) / throughput
    seconds += sum(pass_seconds(tagger.embedder, labelled) for tagger in teacher.taggers)
    # From stored activations, a later pass over the labelled images runs only the tuned blocks.
    again = 0 if settings.store_activations else labelled + (settings.epochs + 1) * len(data.val)
    return seconds + pass_seconds(embedder, seeds * (images + again))
