"""The one Lightning module, for teachers and students. It keeps the weights of its best epoch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch import Tensor, nn

from potstill.errors import BadInput, CannotMeasure
from potstill.models.backbones import BATCH_NORMS
from potstill.models.classifier import Classifier
from potstill.training.criterion import Criterion
from potstill.training.dataset import Batch, TrainSet
from potstill.training.optimising import make_optimiser, make_schedule, sam_ascent_step


class EpochBatches:
    """This process's part of each of an epoch's batches."""

    def __init__(self, train_set: TrainSet, epoch: int) -> None:
        order = train_set.order(epoch)
        rank, processes = train_set.context.distributed.rank, train_set.context.distributed.world_size
        if len(order) < processes:
            raise BadInput(f"{len(order)} training images are too few for {processes} processes. Start fewer.")
        # Never a batch of one image, which batch normalisation cannot train on.
        most_steps = max(1, len(order) // (2 * processes))
        steps = min(math.ceil(len(order) / train_set.settings.batch_size), most_steps)
        self.train_set = train_set
        self.epoch = epoch
        self.rows = [rows[rank::processes] for rows in np.array_split(order, steps)]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Batch]:
        batches = (self.train_set.batch(rows, self.epoch) for rows in self.rows)
        # A generator, so that nothing is read before Lightning has seeded the epoch and asks for its first batch.
        yield from self.train_set.context.read_ahead(batches)


def set_training(model: nn.Module, update_batch_norm: bool) -> None:
    """Put a model in training mode, except for its batch normalisation unless that is to be updated."""
    model.train()
    for layer in model.modules():
        # With the statistics of a few new classes, a pretrained network's features are no longer those that it learned.
        if isinstance(layer, BATCH_NORMS):
            layer.train(update_batch_norm)


class ClassifierModule(pl.LightningModule):
    """Trains `model`. Callbacks find it there, and `train_loss` and `val_loss` in `trainer.callback_metrics`."""

    def __init__(
        self,
        model: Classifier,
        train_set: TrainSet,
        criterion: Criterion,
        validation_loss: Callable[[], float],
        keep_last_epoch: bool,
        curve_loggers: Sequence[Logger],
    ) -> None:
        super().__init__()
        self.model = model
        self.train_set = train_set
        self.criterion = criterion
        self.settings = train_set.settings
        self.validation_loss = validation_loss
        self.keep_last_epoch = keep_last_epoch
        self.curve_loggers = curve_loggers
        self.strict_loading = False  # Checkpoints leave out frozen weights.
        self.steps_per_epoch = math.ceil(len(EpochBatches(train_set, 0)) / self.settings.accumulate)
        self.count_images: Callable[[int], None] = lambda _: None
        self.val_losses: list[float] = []
        """By epoch. The starting weights count as epoch 0."""
        self.best_state: dict[str, Tensor] = {}
        self._weights_before_ascent: list[tuple[Tensor, Tensor]] = []

    @property
    def finished_epochs(self) -> int:
        """How many epochs have been trained and validated."""
        return len(self.val_losses) - 1

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights are kept."""
        return self.finished_epochs if self.keep_last_epoch else int(np.argmin(self.val_losses))

    def validate(self) -> None:
        """Record the validation loss of the weights as they are, and keep them if they are the best."""
        loss, epoch = self.validation_loss(), len(self.val_losses)
        if not math.isfinite(loss):
            raise CannotMeasure(
                f"Training diverged in epoch {epoch}: the model gives NaN or infinity. "
                f"Set a `learning_rate` below {self.settings.learning_rate:g}, or `training_precision: fp32`."
            )
        self.val_losses.append(loss)
        if self.best_epoch == epoch:
            self.best_state = self.model.changing_state()
        for logger in self.curve_loggers:
            logger.log_metrics({"val_loss": loss, "epoch": epoch}, epoch * self.steps_per_epoch)

    @override
    def train_dataloader(self) -> EpochBatches:
        return EpochBatches(self.train_set, self.finished_epochs)

    @override
    def configure_optimizers(self) -> Any:
        optimiser = make_optimiser(self.model, self.criterion, self.settings)
        schedule = make_schedule(optimiser, self.settings.schedule, self.settings.epochs * self.steps_per_epoch)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @override
    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no random state, so dropout is seeded anew for each epoch.
        torch.manual_seed((self.train_set.seed * 10_007 + len(self.val_losses)) * (1 + self.global_rank))
        set_training(self.model, self.settings.update_batch_norm)

    @override
    def training_step(self, batch: Batch) -> Tensor:
        # SAM stays inside the step, so that accumulation, loss scaling and DDP work as they do without it.
        if self.settings.sam_radius:
            tuned = [weight for weight in self.parameters() if weight.requires_grad]
            before = sam_ascent_step(self._loss(batch), tuned, self.settings.sam_radius)
            self._weights_before_ascent = list(zip(tuned, before, strict=True))
        loss, images = self._loss(batch), len(batch["inputs"])
        self.log("train_loss", loss, batch_size=images, logger=bool(self.curve_loggers))
        self.count_images(images * self.trainer.world_size)
        return loss

    @override
    def on_after_backward(self) -> None:
        while self._weights_before_ascent:
            weight, before = self._weights_before_ascent.pop()
            weight.data.copy_(before)

    @override
    def on_train_epoch_end(self) -> None:
        self.validate()
        self.log("val_loss", self.val_losses[-1], logger=False)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["potstill"] = (self.val_losses, self.best_state)
        # With LoRA, the frozen weights would be nearly all of the file.
        for name, weight in self.named_parameters():
            if not weight.requires_grad:
                del checkpoint["state_dict"][name]

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.val_losses, self.best_state = checkpoint["potstill"]

    def _loss(self, batch: Batch) -> Tensor:
        embedder = self.train_set.embedder
        features = embedder.apply_in_training(self.model.backbone, batch["inputs"], batch["views"], self.settings)
        return self.criterion(features, self.model.heads(features), batch)
