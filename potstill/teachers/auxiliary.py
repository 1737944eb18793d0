"""Auxiliary labels from nothing: a pretrained classifier's top answers, as the tags of a multi-label head."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.errors import BadInput
from potstill.models.backbones import Backbone
from potstill.models.sources import fetch
from potstill.spec import Architecture, Head
from potstill.store import make_key
from potstill.training.context import RunContext
from potstill.training.features import Embedder, weight_bytes
from potstill.training.plan import Tagger

_ANSWERS_PER_IMAGE = 5
# Of ImageNet-21k's classes, few occur in any one collection of photos.
_MOST_TAGS = 256


class _TopAnswers(nn.Module):
    def __init__(self, classifier: Backbone) -> None:
        super().__init__()
        self.classifier, self.count = classifier, min(_ANSWERS_PER_IMAGE, (classifier.width + 1) // 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(pixels).topk(self.count).indices


def plan_tagger(backbone: str, task: AuxiliaryTask) -> Tagger:
    """Fetch and try the classifier whose answers are the task's labels."""
    source = fetch(backbone)

    def load() -> _TopAnswers:
        return _TopAnswers(source.backbone(Architecture(), keep_classifier=True))

    built = load()
    if getattr(built.classifier.net, "num_classes", None) == 0:
        raise BadInput(f"{backbone} has no classifier, so it gives no auxiliary labels. Name a model that has one.")
    key, size = make_key(source.key, "top answers", built.count), built.classifier.input.size
    return Tagger(task, source, Embedder(f"tags by {backbone}", key, size, built.count, weight_bytes(built), load))


def with_tags(embedder: Embedder, catalogs: Sequence[Catalog], context: RunContext) -> list[Catalog]:
    """Each catalog with one more head, named as the embedder. The first one's commonest answers are its classes."""
    answers = [embedder.features(catalog.photos, context)[:].astype(int) for catalog in catalogs]
    answered, counts = np.unique(answers[0], return_counts=True)
    tags = answered[np.argsort(-counts, kind="stable")[:_MOST_TAGS]]
    head = Head(name=embedder.name, kind="multi", classes=tuple(map(str, tags)))
    return [
        catalog.with_head(head, (of_catalog[:, :, None] == tags).any(axis=1).astype(np.int8))
        for catalog, of_catalog in zip(catalogs, answers, strict=True)
    ]
