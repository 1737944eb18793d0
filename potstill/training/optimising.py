"""AdamW with its rates and schedule, and the uphill step of sharpness-aware minimisation."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from potstill.config import TrainingSettings
from potstill.models.blocks import weight_depths

_WARM_UP_SHARE = 0.1
_LEAST_LEARNING_RATE_OF_CRITERION = 1e-3
# Keeps small FP16 gradients from rounding to zero. It cancels, since only the direction is used.
_GRADIENT_SCALE = 128


def make_optimiser(model: nn.Module, criterion: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    """AdamW with layer-wise decay of the learning rate, and with weight decay for matrices only."""
    learning_rate = settings.learning_rate
    assert learning_rate is not None
    depths = weight_depths(model)
    deepest = max(depths.values())
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for weight, depth in depths.items():
        weight_decay = settings.weight_decay if weight.ndim > 1 else 0.0
        groups[learning_rate * settings.layer_decay ** (deepest - depth), weight_decay].append(weight)
    # A criterion's layers start untrained, so they need a higher rate than a pretrained backbone bears.
    groups[max(learning_rate, _LEAST_LEARNING_RATE_OF_CRITERION), 0.0].extend(criterion.parameters())
    return torch.optim.AdamW(
        [
            {"params": [weight for weight in weights if weight.requires_grad], "lr": lr, "weight_decay": weight_decay}
            for (lr, weight_decay), weights in groups.items()
        ],
        fused=True,
    )


def make_schedule(optimiser: torch.optim.Optimizer, kind: str, steps: int) -> LambdaLR:
    """A linear warm-up, times a cosine or two tenfold drops."""

    def share_of_peak(step: int) -> float:
        done = step / steps
        falling = (1 + math.cos(math.pi * done)) / 2 if kind == "cosine" else 0.1 ** ((done >= 0.5) + (done >= 0.75))
        return min(1, (step + 1) / (_WARM_UP_SHARE * steps)) * falling

    return LambdaLR(optimiser, share_of_peak)


def sam_ascent_step(loss: Tensor, weights: Sequence[Tensor], radius: float) -> list[Tensor]:
    """Move the weights `radius` along the loss's gradient. Returns their values from before."""
    gradients = torch.autograd.grad(_GRADIENT_SCALE * loss, weights, materialize_grads=True)
    length = torch.nn.utils.get_total_norm(gradients).clamp(min=1e-12)
    before = [weight.detach().clone() for weight in weights]
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight += (radius / length * gradient).nan_to_num(0, 0, 0)
    # Autocast would otherwise go on with its copies of the old weights.
    torch.clear_autocast_cache()
    return before
