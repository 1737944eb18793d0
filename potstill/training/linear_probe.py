"""One head fitted on fixed features with L-BFGS, under the same masked loss as all other training."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from potstill.evaluation.calibration import LogLoss, fit_temperature
from potstill.models.classifier import head_layer
from potstill.training.losses import HeadLoss

# From strong to weak, until validation loss stops falling. The strongest would shrink an MLP to nothing.
_PENALTIES = [10 ** (-step / 2) for step in range(11)]
_PENALTIES_FOR_MLP = _PENALTIES[3:]
_ITERATIONS = 60
# Bounds the memory of a pass, whatever the number of images and classes.
_CELLS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Scaling:
    """One scale for all dimensions: scaling each alone would blow up those that hardly vary."""

    mean: Tensor
    scale: Tensor
    length: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Scaling":
        """The scaling that centres these features, and gives their dimensions a mean variance of 1."""
        scale = features.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-6)
        return cls(features.mean(dim=0), scale, features.norm(dim=1).mean())

    def of_unit_weights(self, weights: np.ndarray) -> Tensor:
        """Weights for features of length 1 become weights for scaled features."""
        return torch.from_numpy(weights).to(self.mean.device) * self.scale / self.length

    def __call__(self, features: Tensor) -> Tensor:
        """The features, centred and scaled."""
        return (features - self.mean).div_(self.scale)

    @torch.no_grad()
    def fold_into(self, layer: nn.Module) -> nn.Module:
        """A layer for scaled features becomes one for raw features."""
        first = next(part for part in layer.modules() if isinstance(part, nn.Linear))
        first.weight.div_(self.scale)
        first.bias.sub_(first.weight @ self.mean)
        return layer


@dataclass(frozen=True)
class LinearProbe:
    """Fits one head: a linear layer, or a small MLP if the loss's settings have `hidden`."""

    loss: HeadLoss
    anchor: Tensor | None = None
    """The weights that the penalty pulls a linear head towards, in place of zero."""
    uneven: bool = False
    """Whether each class counts equally in the choice of a penalty."""

    def anchored(self, weights: Tensor, features: Tensor, targets: Tensor) -> "LinearProbe":
        """Anchored to as much of these weights as the labels bear out: class names may mean nothing."""
        logits, prior, known = (v.cpu().numpy() for v in (features @ weights.T, self._prior(targets), targets))
        loss = LogLoss(self.loss.head, known, self.uneven)
        best = minimize_scalar(lambda share: loss(share * logits + prior), bounds=(0, 1))
        return replace(self, anchor=round(float(best.x), 2) * weights)

    def fit(self, features: Tensor, targets: Tensor, penalty: float, start: nn.Module | None = None) -> nn.Module:
        """The layer of least loss with this L2 penalty. All images must have a label, which may be a probability."""
        head, prior = self.loss.head, self._prior(targets)
        layer = deepcopy(start) if start else self._fresh(features, prior)
        *_, bias = layer.parameters()
        anchor: Tensor | float = 0 if self.anchor is None else self.anchor
        rows = math.ceil(_CELLS_AT_ONCE / len(head.classes))
        optimiser = torch.optim.LBFGS(
            layer.parameters(), max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimiser.zero_grad()
            size = sum((weight - anchor).square().sum() for weight in layer.parameters() if weight.ndim > 1)
            # The pull on the bias keeps it finite for a class without examples.
            total = penalty / 2 * (size + 0.01 * (bias - prior).square().sum())
            total.backward()
            for inputs, wanted in zip(features.split(rows), targets.split(rows), strict=True):
                part = self.loss(layer(inputs), wanted) * (len(inputs) / len(features) / head.loss_scale)
                part.backward()
                total = total.detach() + part.detach()
            return total

        optimiser.step(closure)
        return layer

    def fit_best(
        self, features: Tensor, targets: Tensor, val_features: Tensor, val_targets: np.ndarray
    ) -> tuple[nn.Module, float]:
        """The fit whose penalty gives the lowest calibrated validation loss, and that penalty."""
        hidden = self.loss.settings.hidden
        best_loss, best = math.inf, None
        for penalty in _PENALTIES_FOR_MLP if hidden else _PENALTIES:
            layer = self.fit(features, targets, penalty, best[0] if best and not hidden else None)
            loss = fit_temperature(self.loss.head, logits_of(layer, val_features), val_targets, self.uneven)[1]
            if best and loss >= best_loss:
                break
            best_loss, best = loss, (layer, penalty)
        assert best is not None
        return best

    def out_of_fold(
        self, features: Tensor, targets: Tensor, folds: np.ndarray, penalty: float, trusted: np.ndarray | bool = True
    ) -> np.ndarray:
        """Logits for each image, from a fit on the trusted images of the other folds."""
        logits = np.zeros(targets.shape, np.float32)
        for fold in np.unique(folds):
            inside, others = folds == fold, torch.from_numpy((folds != fold) & trusted)
            if others.any():
                layer = self.fit(features[others], targets[others], penalty)
                logits[inside] = logits_of(layer, features[torch.from_numpy(inside)])
        return logits

    def _prior(self, targets: Tensor) -> Tensor:
        # PyTorch would copy the cells to eight bytes each before summing them.
        cells = targets.cpu().numpy()
        present, known = cells.clip(min=0).sum(axis=0), (cells >= 0).sum(axis=0)
        share = torch.tensor((present + 0.5) / (known + 1), dtype=torch.float32).to(targets.device)
        if self.loss.weights is not None and not self.loss.head.multi:
            share = share * self.loss.weights
        return share.logit() if self.loss.head.multi else share.log()

    def _fresh(self, features: Tensor, prior: Tensor) -> nn.Module:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            layer = head_layer(features.shape[1], len(prior), self.loss.settings.hidden).to(features.device)
        *_, weight, bias = layer.parameters()
        weight.data = torch.zeros_like(weight) if self.anchor is None else self.anchor.clone()
        bias.data = prior.clone()
        return layer


@torch.no_grad()
def logits_of(layer: nn.Module, features: Tensor) -> np.ndarray:
    """A fitted layer's output, as an array."""
    return layer(features).cpu().numpy()
