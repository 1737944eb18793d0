"""A finished model's heads, as the start of a teacher's heads on that model's backbone."""

import numpy as np
from safetensors import safe_open

from potstill.artifact import WEIGHTS_FILE, Artifact
from potstill.data.catalog import Catalog
from potstill.spec import Head, name_key
from potstill.training.context import RunContext
from potstill.training.features import FEATURE_BATCH, Embedder


def earlier_weights(
    artifact: Artifact, embedder: Embedder, train: Catalog, context: RunContext
) -> dict[str, np.ndarray]:
    """Anchors for `fit_probe`: the model's weights for each class that it knows by name, and zeros for the others."""
    batches = embedder.features(train.photos, context).batches(FEATURE_BATCH)
    length = np.concatenate([np.linalg.norm(features, axis=1) for features in batches]).mean()
    anchors, heads = {}, artifact.manifest.spec.heads
    with safe_open(artifact.file(WEIGHTS_FILE), "numpy") as state:
        for head in train.heads:
            anchors[head.name] = np.zeros((len(head.classes), embedder.width), np.float32)
            if earlier := _counterpart(head, heads):
                known = [name for name in head.classes if name_key(name) in earlier.positions()]
                weights = state.get_tensor(f"heads.layers.{heads.index(earlier)}.weight")[earlier.columns(known)]
                # A softmax ignores what all classes share, and without that, zero is a neutral start for a new class.
                weights = weights if head.multi else weights - weights.mean(axis=0)
                anchors[head.name][head.columns(known)] = weights * length / earlier.temperature
    return anchors


def _counterpart(head: Head, heads: tuple[Head, ...]) -> Head | None:
    """Of the heads that share a class with this one, the one of the same name, or else the one that shares most."""
    shared = {other: len(head.positions().keys() & other.positions().keys()) for other in heads}
    fitting = [other for other in heads if shared[other] and other.kind == head.kind]
    return max(fitting, key=lambda other: (name_key(other.name) == name_key(head.name), shared[other]), default=None)
