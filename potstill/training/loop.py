"""Running Lightning's trainer on one model: on any number of processes, and going on after a crash."""

import json
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import override
from zipfile import is_zipfile

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor

from potstill.data.catalog import Catalog
from potstill.evaluation.calibration import calibrated_loss
from potstill.host import quiet_loggers
from potstill.models.classifier import Classifier
from potstill.models.devices import autocast, move_for_training, reusing_memory
from potstill.predictions import join_scores
from potstill.progress import progress, say
from potstill.store import replacing
from potstill.training.criterion import Criterion
from potstill.training.dataset import TrainSet
from potstill.training.features import run_batches
from potstill.training.lightning_module import ClassifierModule

_HISTORY_FILE, _CHECKPOINT_FILE = "history.json", "last.ckpt"
# PyTorch's loss scale starts at 65,536, and a step is skipped each time that it has to halve. A short training would
# lose much of its warm-up that way, so the scale starts low and grows sooner.
_FIRST_LOSS_SCALE, _STEPS_PER_DOUBLING = 128.0, 200
_SIGTERM_EXIT_CODE = 143


@dataclass(frozen=True)
class History:
    """How a training went."""

    val_loss: list[float]
    """By epoch. The starting weights count as epoch 0."""
    best_epoch: int

    @classmethod
    def read(cls, folder: Path) -> "History":
        """The history that `fit` left in a folder."""
        return cls(**json.loads((folder / _HISTORY_FILE).read_text()))


def fit(
    name: str,
    model: Classifier,
    train_set: TrainSet,
    criterion: Criterion,
    val: Catalog,
    folder: Path,
    *,
    keep_epoch: int | None = None,
    callbacks: Sequence[pl.Callback] = (),
) -> None:
    """Train `model` in place. It ends on the CPU with the weights of its best epoch, or else of `keep_epoch`.

    `folder` gets the history. It holds a checkpoint meanwhile, from which a second call goes on.
    """
    context, settings = train_set.context, train_set.settings
    dtype, epochs = context.dtype(model), keep_epoch or settings.epochs
    validation_loss = _validation(model, train_set, val, dtype)
    move_for_training(model, context.device)
    if settings.checkpointing:
        model.backbone.save_memory()
    loggers = context.loggers(name) if context.distributed.is_main_process else []
    module = ClassifierModule(model, train_set, criterion, validation_loss, keep_epoch is not None, loggers)

    checkpoint = context.distributed.broadcast(lambda: folder / _CHECKPOINT_FILE)
    # A power cut can leave even a renamed checkpoint without its end.
    resuming = context.distributed.broadcast(lambda: is_zipfile(checkpoint))
    if resuming:
        module.on_load_checkpoint(torch.load(checkpoint, "cpu", weights_only=True))
        say(f"  {name}: resuming after epoch {module.finished_epochs}")
    else:
        module.validate()
    images = (epochs - module.finished_epochs) * len(train_set.order(0))
    with reusing_memory(), progress(f"Training {name}", images) as module.count_images:
        _run_trainer(
            module, epochs, dtype, [*callbacks, _AtomicCheckpoint(checkpoint)], checkpoint if resuming else None
        )

    model.load_state_dict(module.best_state, strict=False)
    model.eval().cpu()
    (folder / _HISTORY_FILE).write_text(json.dumps(vars(History(module.val_losses, module.best_epoch))))
    context.distributed.broadcast(lambda: checkpoint.unlink(missing_ok=True))
    chosen_by = "" if keep_epoch else f", validation loss {module.val_losses[module.best_epoch]:.3f}"
    say(f"  {name}: kept epoch {module.best_epoch} of {module.finished_epochs}{chosen_by}")


def _validation(model: Classifier, train_set: TrainSet, val: Catalog, dtype: torch.dtype) -> Callable[[], float]:
    """A function that gives the model's calibrated validation loss. Each process scores its share of the images."""
    context, embedder = train_set.context, train_set.embedder
    rows = np.array_split(np.arange(len(val)), context.distributed.world_size)[context.distributed.rank]
    inputs = embedder.inputs(val.photos, context).take(rows)

    def logits_of(batch: Tensor) -> dict[str, Tensor]:
        return model.heads(embedder.apply(model.backbone, batch.to(context.device), None))

    def validation_loss() -> float:
        model.eval()
        with autocast(context.device, dtype):
            share = run_batches(logits_of, inputs.batches(context.batch_size)) if len(rows) else None
        logits = join_scores(filter(None, context.distributed.gather(share)))
        return calibrated_loss(val.heads, logits, val.targets, context.uneven)

    return validation_loss


class _AtomicCheckpoint(pl.callbacks.Checkpoint):
    """Saves after each epoch. Lightning calls a `Checkpoint` after the module has validated, and others before."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Every process must call Lightning, but only the first one writes.
        with replacing(self.path) if trainer.is_global_zero else nullcontext(self.path) as partial:
            trainer.save_checkpoint(partial, weights_only=False)


def _precision(dtype: torch.dtype, device: torch.device) -> Precision:
    if dtype == torch.float32:
        return Precision()
    if dtype == torch.bfloat16:
        return MixedPrecision("bf16-mixed", device.type)
    scaler = torch.GradScaler(device.type, _FIRST_LOSS_SCALE, growth_interval=_STEPS_PER_DOUBLING)
    return MixedPrecision("16-mixed", device.type, scaler)


def _run_trainer(
    module: ClassifierModule, epochs: int, dtype: torch.dtype, callbacks: list[pl.Callback], resume_from: Path | None
) -> None:
    device, distributed = module.train_set.context.device, module.train_set.context.distributed
    is_distributed = distributed.world_size > 1
    with quiet_loggers("pytorch_lightning", "lightning_fabric"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=distributed.local_world_size,
            num_nodes=distributed.world_size // distributed.local_world_size,
            # Backbones hold weights that classification never uses, such as a mask token.
            strategy=DDPStrategy(find_unused_parameters=True) if is_distributed else SingleDeviceStrategy(device),
            plugins=[
                TorchElasticEnvironment() if is_distributed else LightningEnvironment(),
                _precision(dtype, device),
            ],
            use_distributed_sampler=False,
            max_epochs=epochs,
            accumulate_grad_batches=module.settings.accumulate,
            reload_dataloaders_every_n_epochs=1,
            callbacks=callbacks,
            logger=list(module.curve_loggers) or False,
            log_every_n_steps=min(10, module.steps_per_epoch),
            enable_progress_bar=any(isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks),
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, ckpt_path=resume_from, weights_only=True)
        except SIGTERMException:
            raise SystemExit(_SIGTERM_EXIT_CODE) from None  # Lightning's own exit would report success.
        except SystemExit:
            # Lightning turns Ctrl-C into exit code 1, which here means a failed check.
            raise KeyboardInterrupt from None
