"""A finished student or control, in PyTorch: the reference for every exported file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import HeadSettings, StudentSettings
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.evaluation.calibration import with_rule
from potstill.models.classifier import InferenceModel
from potstill.models.devices import reusing_memory
from potstill.predictions import Predictions
from potstill.spec import Embedding, InputSpec, ModelSpec, SameRoom, Unfamiliar
from potstill.store import make_key
from potstill.training.augmentation import apply_augmentation
from potstill.training.context import RunContext
from potstill.training.loop import History
from potstill.training.plan import StudentPlan


@dataclass(frozen=True)
class TrainedModel:
    """A trained and calibrated classifier."""

    plan: StudentPlan
    """What it was made from."""
    settings: StudentSettings
    """What it was trained with. A control's differ from the plan's."""
    key: str
    """Stands for its architecture and weights."""
    module: InferenceModel
    """The network. It takes uint8 (images, size, size, 3), and gives one tensor of probabilities per head."""
    input: InputSpec
    """How a photo becomes its input."""
    history: History
    """The validation loss by epoch, and the epoch that was kept."""
    val_loss: float = np.nan
    """The calibrated loss on validation data."""
    val_score: float = np.nan
    """The sum of the heads' headline metrics on validation data."""
    embedding: Embedding | None = None
    """What its `embedding` output means, if it has one."""
    same_room: SameRoom | None = None
    """What its `same_room` output means, if it has one."""
    unfamiliar: Unfamiliar | None = None
    """What its `unfamiliar` output means, if it has one."""
    _features: dict[str, Tensor] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        """Its input and outputs."""
        return ModelSpec(
            input=self.input,
            heads=self.module.heads,
            embedding=self.embedding,
            same_room=self.same_room,
            unfamiliar=self.unfamiliar,
        )

    def with_weights(self, key: str, module: InferenceModel) -> "TrainedModel":
        """The same model with another backbone's weights."""
        return replace(self, key=key, module=module, _features={})

    def with_output(self, name: str, head: nn.Module, head_key: str) -> "TrainedModel":
        """The same model with this layer on its features. The caller adds what the output means."""
        module = InferenceModel(self.module.classifier.with_output(name, head), self.module.heads)
        return replace(self, key=make_key(self.key, head_key), module=module)

    def with_rules(self, rules: Mapping[str, HeadSettings], val: Catalog, context: RunContext) -> "TrainedModel":
        """The same model with the thresholds that the recipe asks for."""
        scores = self.predict(val.photos, context).scores
        heads = [with_rule(h, rules.get(h.name), scores[h.name], val.targets[h.name]) for h in self.module.heads]
        return replace(self, module=InferenceModel(self.module.classifier, heads))

    @torch.no_grad()
    def predict(self, photos: Photos, context: RunContext) -> Predictions:
        """Its outputs for whole photos."""
        outputs = zip(self.spec.outputs, self.module.from_features(self.features(photos, context)), strict=True)
        return Predictions(photos.ids, self.module.heads, {name: values.numpy() for name, values in outputs})

    @torch.no_grad()
    def features(self, photos: Photos, context: RunContext) -> Tensor:
        """The backbone's features of whole photos, in FP32. They are kept, since heads and thresholds may change."""
        key = make_key(photos.ids)
        if key not in self._features:
            backbone, size = self.module.classifier.backbone.eval().to(context.device), self.input.size
            by_batch = []
            # cuDNN would otherwise round convolutions to TF32.
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), reusing_memory():
                for pixels in photos.pixels(size, context.store).batches(context.batch_size):
                    images = apply_augmentation(torch.from_numpy(pixels).to(context.device), None, size)
                    by_batch.append(backbone(images).cpu())
            backbone.cpu()
            self._features[key] = torch.cat(by_batch)
        return self._features[key]
