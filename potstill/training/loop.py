"""The one Lightning module, for teachers and students. It keeps the best validation epoch and resumes after a crash."""

import json
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from potstill.data.catalog import Catalog
from potstill.errors import BadInput, CannotMeasure
from potstill.evaluation.calibration import calibrated_loss
from potstill.models.classifier import Classifier
from potstill.models.devices import autocast, fast_dtype, move_for_training, quick_backward_pass, reusing_memory
from potstill.predictions import join_scores
from potstill.progress import progress, say
from potstill.store import replacing
from potstill.training.features import run_batches
from potstill.training.objective import Batch, Objective
from potstill.training.optimising import make_optimiser, make_schedule, sam_ascent_step

_HISTORY_FILE, _CHECKPOINT_FILE = "history.json", "last.ckpt"
_PRECISIONS: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


@dataclass(frozen=True)
class History:
    val_loss: list[float]
    """By epoch. The starting weights count as epoch 0."""
    best_epoch: int

    @classmethod
    def read(cls, folder: Path) -> "History":
        return cls(**json.loads((folder / _HISTORY_FILE).read_text()))


class _Batches(Dataset[Batch]):
    """This process's part of each batch."""

    def __init__(self, objective: Objective, epoch: int) -> None:
        order, distributed = objective.order(epoch), objective.context.distributed
        if len(order) < distributed.size:
            raise BadInput(f"{len(order)} training images are too few for {distributed.size} processes. Start fewer.")
        # Never a batch of one image, which batch normalisation cannot train on.
        steps = max(1, min(math.ceil(len(order) / objective.settings.batch_size), len(order) // (2 * distributed.size)))
        self.objective, self.epoch = objective, epoch
        self.rows = [rows[distributed.rank :: distributed.size] for rows in np.array_split(order, steps)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, step: int) -> Batch:
        return self.objective.batch(self.rows[step], self.epoch)


def set_training(model: nn.Module, update_batch_norm: bool) -> None:
    model.train()
    for layer in model.modules():
        # With the statistics of a few new classes, a pretrained network's features are no longer those that it learned.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train(update_batch_norm)


class _Training(pl.LightningModule):
    def __init__(
        self, model: Classifier, objective: Objective, judge: Callable[[], float], last: bool, logs: Sequence[Logger]
    ) -> None:
        super().__init__()
        self.model, self.objective, self.settings = model, objective, objective.settings
        self.strict_loading = False
        self.judge, self.keep_last, self.logs = judge, last, logs
        self.advance: Callable[[int], None] = lambda _: None
        self.val_losses: list[float] = []
        self.best_state: dict[str, Tensor] = {}
        self.downhill: list[tuple[Tensor, Tensor]] = []
        self.steps_per_epoch = math.ceil(len(_Batches(objective, 0)) / self.settings.accumulate)

    @property
    def best_epoch(self) -> int:
        return len(self.val_losses) - 1 if self.keep_last else int(np.argmin(self.val_losses))

    def train_dataloader(self) -> DataLoader[Batch]:
        batches = _Batches(self.objective, len(self.val_losses) - 1)
        return DataLoader(batches, batch_size=None, pin_memory=self.device.type == "cuda")

    def configure_optimizers(self) -> Any:
        optimiser = make_optimiser(self.model, self.objective, self.settings)
        schedule = make_schedule(optimiser, self.settings.schedule, self.settings.epochs * self.steps_per_epoch)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no random state, so dropout is seeded anew for each epoch.
        torch.manual_seed((self.objective.seed * 10_007 + len(self.val_losses)) * (1 + self.global_rank))
        set_training(self.model, self.settings.update_batch_norm)

    def loss(self, batch: Batch) -> Tensor:
        with quick_backward_pass(self.objective.embedder.size, self.settings.checkpointing):
            features = self.objective.embedder.apply(self.model.backbone, batch["inputs"], batch["views"])
        return self.objective(features, self.model.heads(features), batch)

    def training_step(self, batch: Batch) -> Tensor:
        # SAM stays inside the step, so that accumulation, loss scaling and DDP work as they do without it.
        if radius := self.settings.sam_radius:
            tuned = [weight for weight in self.parameters() if weight.requires_grad]
            self.downhill = list(zip(tuned, sam_ascent_step(self.loss(batch), tuned, radius), strict=True))
        loss = self.loss(batch)
        if self.logs:
            self.log("train_loss", loss, batch_size=len(batch["inputs"]))
        self.advance(len(batch["inputs"]) * self.trainer.world_size)
        return loss

    def on_after_backward(self) -> None:
        while self.downhill:
            weight, before = self.downhill.pop()
            weight.data.copy_(before)

    def validate(self) -> None:
        loss, epoch = self.judge(), len(self.val_losses)
        if not math.isfinite(loss):
            raise CannotMeasure(
                f"Training diverged in epoch {epoch}: the model gives NaN or infinity. "
                f"Set a `learning_rate` below {self.settings.learning_rate:g}."
            )
        self.val_losses.append(loss)
        if self.best_epoch == epoch:
            self.best_state = self.model.changing_state()
        for log in self.logs:
            log.log_metrics({"val_loss": loss, "epoch": epoch}, epoch * self.steps_per_epoch)

    def on_train_epoch_end(self) -> None:
        self.validate()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["potstill"] = (self.val_losses, self.best_state)
        # With LoRA, the frozen weights would be nearly all of the file.
        for name, weight in self.named_parameters():
            if not weight.requires_grad:
                del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.val_losses, self.best_state = checkpoint["potstill"]


class _AtomicCheckpoint(pl.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        path = Path(self.dirpath or "") / _CHECKPOINT_FILE
        # Every process must call Lightning, but only the first one writes.
        with replacing(path) if trainer.is_global_zero else nullcontext(path) as partial:
            trainer.save_checkpoint(partial, weights_only=False)


def fit(
    name: str, model: Classifier, objective: Objective, val: Catalog, folder: Path, keep_epoch: int | None = None
) -> None:
    """Train `model` in place. It ends on the CPU with the weights of its best epoch, or else of `keep_epoch`."""
    context, settings = objective.context, objective.settings
    device, dtype, epochs = context.device, fast_dtype(model, context.device), keep_epoch or settings.epochs
    own_rows = np.array_split(np.arange(len(val)), context.distributed.size)[context.distributed.rank]
    val_inputs = objective.embedder.inputs(val.photos, context).take(own_rows)

    def score(inputs: Tensor) -> dict[str, Tensor]:
        return model.heads(objective.embedder.apply(model.backbone, inputs.to(device), None))

    def judge() -> float:
        model.eval()
        with autocast(device, dtype):
            own = [run_batches(score, val_inputs.batches(context.batch_size))] if len(own_rows) else []
        logits = join_scores(part for parts in context.distributed.gather(own) for part in parts)
        return calibrated_loss(val.heads, logits, val.targets, context.uneven)

    move_for_training(model, device)
    if settings.checkpointing:
        model.backbone.save_memory()
    module = _Training(
        model,
        objective,
        judge,
        keep_epoch is not None,
        context.loggers(name) if context.distributed.is_main_process else [],
    )
    # A power cut can leave even a renamed checkpoint without its end.
    checkpoint, resuming = context.distributed.broadcast(lambda: (path := folder / _CHECKPOINT_FILE, is_zipfile(path)))
    if resuming:
        module.on_load_checkpoint(torch.load(checkpoint, "cpu", weights_only=True))
        say(f"  {name}: resuming after epoch {len(module.val_losses) - 1}")
    else:
        module.validate()
    images = (epochs + 1 - len(module.val_losses)) * len(objective.order(0))
    with warnings.catch_warnings(), reusing_memory(), progress(f"Training {name}", images) as module.advance:
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        _run_trainer(module, epochs, dtype, checkpoint, resuming)
    model.load_state_dict(module.best_state, strict=False)
    model.eval().cpu()
    best = module.best_epoch
    (folder / _HISTORY_FILE).write_text(json.dumps(vars(History(module.val_losses, best))))
    context.distributed.broadcast(lambda: checkpoint.unlink(missing_ok=True))
    judged = "" if keep_epoch else f", validation loss {module.val_losses[best]:.3f}"
    say(f"  {name}: kept epoch {best} of {epochs}{judged}")


def _run_trainer(module: _Training, epochs: int, dtype: torch.dtype, checkpoint: Path, resuming: bool) -> None:
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    device, distributed = module.objective.context.device, module.objective.context.distributed
    together = distributed.size > 1
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" and not together else distributed.local_size,
        num_nodes=distributed.size // distributed.local_size,
        # Backbones hold weights that classification never uses, such as a mask token.
        strategy=DDPStrategy(find_unused_parameters=True) if together else "auto",
        plugins=[TorchElasticEnvironment() if together else LightningEnvironment()],
        use_distributed_sampler=False,
        precision=_PRECISIONS[dtype],
        max_epochs=epochs,
        accumulate_grad_batches=module.settings.accumulate,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[_AtomicCheckpoint(checkpoint.parent, save_on_train_epoch_end=True)],
        logger=list(module.logs) or False,
        log_every_n_steps=min(10, module.steps_per_epoch),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(module, ckpt_path=checkpoint if resuming else None, weights_only=True)
    except SIGTERMException:
        raise SystemExit(143) from None  # Lightning's own exit would report success.
    except SystemExit:
        raise KeyboardInterrupt from None  # Lightning turns Ctrl-C into exit code 1, which here means a failed check.
