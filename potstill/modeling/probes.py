"""Linear heads fitted on fixed features: logistic regression under the same masked loss as all other training."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from potstill.data.catalog import Catalog
from potstill.evaluation.calibration import fit_temperature
from potstill.modeling.classifier import Heads
from potstill.modeling.features import Embedder, Workbench
from potstill.modeling.losses import hard_loss
from potstill.predictions import Scores
from potstill.spec import Head

# From strong to weak, each fit starting from the one before, until validation loss stops falling.
_PENALTIES = [10 ** (-step / 2) for step in range(11)]
_FOLDS = 4
_ITERATIONS = 60


@dataclass(frozen=True)
class Probe:
    heads: Heads
    out_of_fold: Scores
    """Logits for the training images, each from a fit that saw nothing of its group. Empty unless asked for."""


def fit_probe(embedder: Embedder, train: Catalog, val: Catalog, bench: Workbench, out_of_fold: bool) -> Probe:
    raw = torch.from_numpy(embedder.features(train.photos + val.photos, bench)[:]).to(bench.device)
    mean = raw[: len(train)].mean(dim=0)
    # One scale for all dimensions: scaling each alone would blow up those that hardly vary.
    scale = (raw[: len(train)] - mean).square().mean().sqrt().clamp(min=1e-6)
    features, val_features = raw.sub_(mean).div_(scale).split([len(train), len(val)])
    folds = torch.from_numpy(np.unique(train.groups, return_inverse=True)[1] % _FOLDS).to(bench.device)
    heads = Heads(train.heads, embedder.width)
    held_out = {}
    for head, layer in zip(train.heads, heads.layers, strict=True):
        targets = torch.from_numpy(train.targets[head.name]).to(bench.device)
        weight, bias, penalty = _fit_best_penalty(head, features, targets, val_features, val.targets[head.name])
        layer.load_state_dict({"weight": weight.T / scale, "bias": bias - mean / scale @ weight})
        if out_of_fold:
            logits = torch.zeros(targets.shape, device=bench.device)
            for fold in folds.unique():
                inside = folds == fold
                weight, bias = _fit(head, features[~inside], targets[~inside], penalty, None)
                logits[inside] = features[inside] @ weight + bias
            held_out[head.name] = logits.cpu().numpy()
    return Probe(heads, held_out)


def _fit_best_penalty(
    head: Head, features: Tensor, targets: Tensor, val_features: Tensor, val_targets: np.ndarray
) -> tuple[Tensor, Tensor, float]:
    best_loss, fit, best_penalty = np.inf, None, _PENALTIES[0]
    for penalty in _PENALTIES:
        weight, bias = _fit(head, features, targets, penalty, fit)
        loss = fit_temperature(head, (val_features @ weight + bias).cpu().numpy(), val_targets)[1]
        if fit is not None and loss >= best_loss:
            break
        best_loss, fit, best_penalty = loss, (weight, bias), penalty
    assert fit is not None
    return *fit, best_penalty


def _fit(
    head: Head, features: Tensor, targets: Tensor, penalty: float, start: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    share = ((targets == 1).sum(dim=0) + 0.5) / ((targets >= 0).sum(dim=0) + 1)
    prior = share.logit() if head.multi else share.log()
    start = start or (features.new_zeros(features.shape[1], len(head.classes)), prior)
    weight, bias = (values.clone().requires_grad_() for values in start)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        # The pull on the bias keeps it finite for a class without examples.
        size = weight.square().sum() + 0.01 * (bias - prior).square().sum()
        loss = hard_loss(head, features @ weight + bias, targets) / head.loss_scale + penalty / 2 * size
        loss.backward()
        return loss.detach()

    optimiser.step(closure)
    return weight.detach(), bias.detach()
