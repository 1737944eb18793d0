"""A finished student or control, in PyTorch: the reference for every exported file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from potstill.config import HeadSettings, StudentSettings
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.evaluation.calibration import with_rule
from potstill.models.classifier import InferenceModel
from potstill.models.devices import reusing_memory
from potstill.models.embedding import early_layers, with_early_layers
from potstill.predictions import Predictions
from potstill.spec import InputSpec, ModelSpec, SameRoom
from potstill.store import make_key
from potstill.training.augmentation import Views, apply_augmentation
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
    same_room: SameRoom | None = None
    """What its embedding means, if it has one."""
    _activations: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        """Its input and outputs."""
        return ModelSpec(input=self.input, heads=self.module.heads, same_room=self.same_room)

    def with_weights(self, key: str, module: InferenceModel) -> "TrainedModel":
        """The same model with another backbone's weights."""
        return replace(self, key=key, module=module, _activations={})

    def with_rules(self, rules: Mapping[str, HeadSettings], val: Catalog, context: RunContext) -> "TrainedModel":
        """The same model with the thresholds that the recipe asks for."""
        scores = self.predict(val.photos, context).scores
        heads = [with_rule(h, rules.get(h.name), scores[h.name], val.targets[h.name]) for h in self.module.heads]
        return replace(self, module=InferenceModel(self.module.classifier, heads))

    @torch.no_grad()
    def predict(self, photos: Photos, context: RunContext) -> Predictions:
        """Its outputs for whole photos."""
        outputs = zip(self.spec.outputs, self.module.from_activations(self.activations(photos, context)), strict=True)
        return Predictions(photos.ids, self.module.heads, {name: values.numpy() for name, values in outputs})

    def activations(self, photos: Photos, context: RunContext) -> list[Tensor]:
        """What `with_early_layers` gives for whole photos. It is kept, since heads and thresholds may still change."""
        key = make_key(photos.ids)
        if key not in self._activations:
            batches = photos.pixels(self.input.size, context.store).batches(context.batch_size)
            self._activations[key] = self.activations_of_views(((batch, None) for batch in batches), context)
        return self._activations[key]

    @torch.no_grad()
    def activations_of_views(
        self, batches: Iterable[tuple[np.ndarray, Views | None]], context: RunContext
    ) -> list[Tensor]:
        """What `with_early_layers` gives for batches of pixels and their views, computed in FP32."""
        device = context.device
        backbone = self.module.classifier.backbone.eval().to(device)
        layers, by_batch = early_layers(backbone), []
        # cuDNN would otherwise round convolutions to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), reusing_memory():
            for pixels, views in batches:
                inputs = torch.from_numpy(pixels).to(device)
                images = apply_augmentation(inputs, views.to(device) if views else None, self.input.size)
                by_batch.append([part.cpu() for part in with_early_layers(backbone, layers, images)])
        backbone.cpu()
        return [torch.cat(parts) for parts in zip(*by_batch, strict=True)]
