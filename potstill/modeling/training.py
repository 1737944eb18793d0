"""The one Lightning module, for teachers and students. It keeps the best validation epoch and resumes after a crash."""

import json
import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from potstill.config import TrainingSettings
from potstill.data.catalog import Catalog
from potstill.errors import CannotMeasure
from potstill.evaluation.calibration import calibrated_loss
from potstill.modeling.classifier import Classifier
from potstill.modeling.devices import autocast, fast_dtype, reusing_memory
from potstill.modeling.features import Workbench, run_batches
from potstill.modeling.objective import Batch, Objective
from potstill.modeling.views import render
from potstill.progress import progress, say
from potstill.store import replacing

HISTORY_FILE = "history.json"

_CHECKPOINT_FILE = "last.ckpt"
_PRECISIONS: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}
_WARM_UP_SHARE = 0.1
_LEAST_RATE_FOR_NEW_LAYERS = 1e-3


class _Batches(Dataset[Batch]):
    def __init__(self, objective: Objective, batch_size: int, epoch: int) -> None:
        order = np.random.default_rng([objective.seed, epoch]).permutation(len(objective.photos))
        self.objective, self.epoch = objective, epoch
        self.rows = np.array_split(order, _steps_per_epoch(len(order), batch_size))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, step: int) -> Batch:
        return self.objective.batch(self.rows[step], self.epoch)


def _steps_per_epoch(images: int, batch_size: int) -> int:
    """Never a batch of one image, which batch normalisation cannot train on."""
    return max(1, min(math.ceil(images / batch_size), images // 2))


def set_training(model: nn.Module, update_batch_norm: bool) -> None:
    model.train()
    for layer in model.modules():
        # With the statistics of a few new classes, a pretrained network's features are no longer those that it learned.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train(update_batch_norm)


class _Training(pl.LightningModule):
    def __init__(
        self, model: Classifier, objective: Objective, settings: TrainingSettings, judge: Callable[[], float]
    ) -> None:
        super().__init__()
        self.model, self.objective, self.settings, self.judge = model, objective, settings, judge
        self.advance: Callable[[int], None] = lambda _: None
        self.val_losses: list[float] = []
        self.best_state: dict[str, Tensor] = {}

    def train_dataloader(self) -> DataLoader[Batch]:
        batches = _Batches(self.objective, self.settings.batch_size, len(self.val_losses) - 1)
        return DataLoader(batches, batch_size=None, pin_memory=self.device.type == "cuda")

    def configure_optimizers(self) -> Any:
        rate = self.settings.learning_rate
        assert rate is not None
        tuned = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in tuned if p.ndim > 1], "weight_decay": self.settings.weight_decay},
            {"params": [p for p in tuned if p.ndim <= 1]},
            {
                "params": [p for p in self.objective.parameters() if p.requires_grad],
                "lr": max(rate, _LEAST_RATE_FOR_NEW_LAYERS),
            },
        ]
        optimiser = torch.optim.AdamW(groups, lr=rate, weight_decay=0, fused=True)
        steps = self.settings.epochs * _steps_per_epoch(len(self.objective.photos), self.settings.batch_size)

        def share_of_peak(step: int) -> float:
            return min(1, (step + 1) / (_WARM_UP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, share_of_peak)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no random state, so dropout is seeded anew for each epoch.
        torch.manual_seed(self.objective.seed * 10_007 + len(self.val_losses))
        set_training(self.model, self.settings.update_batch_norm)

    def training_step(self, batch: Batch) -> Tensor:
        features = self.model.backbone(render(batch["pixels"], batch["views"], self.model.backbone.input.size))
        self.advance(len(features))
        return self.objective(features, self.model.heads(features), batch)

    def validate(self) -> None:
        loss = self.judge()
        if not math.isfinite(loss):
            raise CannotMeasure(
                f"Training diverged in epoch {len(self.val_losses)}: the model gives NaN or infinity. "
                f"Set a `learning_rate` below {self.settings.learning_rate:g}."
            )
        if loss < min(self.val_losses, default=math.inf):
            frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
            state = self.model.state_dict()
            self.best_state = {name: state[name].detach().to("cpu", copy=True) for name in state.keys() - frozen}
        self.val_losses.append(loss)

    def on_train_epoch_end(self) -> None:
        self.validate()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["potstill"] = (self.val_losses, self.best_state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.val_losses, self.best_state = checkpoint["potstill"]


class _AtomicCheckpoint(pl.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        with replacing(Path(self.dirpath or "") / _CHECKPOINT_FILE) as partial:
            trainer.save_checkpoint(partial, weights_only=False)


def fit(
    name: str,
    model: Classifier,
    objective: Objective,
    val: Catalog,
    settings: TrainingSettings,
    bench: Workbench,
    folder: Path,
) -> None:
    """Train `model` in place, ending on the CPU with its best weights. The starting weights count as epoch 0."""
    device, dtype = bench.device, fast_dtype(model, bench.device)
    val_pixels = val.photos.pixels(model.backbone.input.size, bench.store)

    def judge() -> float:
        model.eval()
        with autocast(device, dtype):
            logits = run_batches(lambda pixels: model(render(pixels.to(device))), val_pixels.batches(bench.batch_size))
        return calibrated_loss(val.heads, logits, val.targets)

    nn.Module.to(model, device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    module = _Training(model, objective, settings, judge)
    checkpoint = folder / _CHECKPOINT_FILE
    if checkpoint.exists():
        module.on_load_checkpoint(torch.load(checkpoint, "cpu", weights_only=True))
        say(f"  {name}: resuming after epoch {len(module.val_losses) - 1}")
    else:
        module.validate()
    images = (settings.epochs + 1 - len(module.val_losses)) * len(objective.photos)
    with warnings.catch_warnings(), reusing_memory(), progress(f"Training {name}", images) as module.advance:
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        _run_trainer(module, device, dtype, checkpoint)
    model.load_state_dict(module.best_state, strict=False)
    model.eval().cpu()
    history = {"val_loss": module.val_losses, "best_epoch": int(np.argmin(module.val_losses))}
    (folder / HISTORY_FILE).write_text(json.dumps(history))
    checkpoint.unlink(missing_ok=True)
    kept = f"kept epoch {history['best_epoch']} of {settings.epochs}"
    say(f"  {name}: {kept}, validation loss {min(module.val_losses):.3f}")


def _run_trainer(module: _Training, device: torch.device, dtype: torch.dtype, checkpoint: Path) -> None:
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision=_PRECISIONS[dtype],
        max_epochs=module.settings.epochs,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[_AtomicCheckpoint(checkpoint.parent, save_on_train_epoch_end=True)],
        plugins=[LightningEnvironment()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    except SIGTERMException:
        raise SystemExit(143) from None  # Lightning's own exit would report success.
    except SystemExit:
        raise KeyboardInterrupt from None  # Lightning turns Ctrl-C into exit code 1, which here means a failed check.
