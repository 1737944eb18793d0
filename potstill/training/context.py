"""What every training step works with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from potstill.config import AugmentSettings, HeadFitting
from potstill.data.parallel import prefetched
from potstill.models.devices import fast_dtype
from potstill.store import Store, make_key
from potstill.training.distributed import DistributedContext

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class RunContext:
    """The store, the device and the processes of a run, and the choices that hold for all of its models."""

    store: Store
    device: torch.device
    augment: AugmentSettings = field(default_factory=lambda: AugmentSettings(flip=False))
    """Never with `flip: auto`, which a run's plan resolves."""
    distributed: DistributedContext = field(default_factory=DistributedContext)
    costs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Per head, what the transport loss charges for answering with a row's class in place of a column's."""
    loggers: Callable[[str], Sequence["Logger"]] = lambda _: ()
    """Gives the Lightning loggers for the model of this name."""
    uneven: tuple[str, ...] = ()
    """The heads whose classes are clearly uneven. In every choice between models, their classes count equally."""
    precision: str = "auto"
    """The recipe's `training_precision`."""

    @property
    def batch_size(self) -> int:
        """The number of images in a pass without gradients."""
        return 16 if self.device.type == "cpu" else 64

    def dtype(self, model: nn.Module) -> torch.dtype:
        """The precision in which this model computes."""
        return _DTYPES.get(self.precision) or fast_dtype(model, self.device)

    def read_ahead[Batch](self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """The same batches, read by another thread while a GPU computes. A CPU has no core to spare for that."""
        return batches if self.device.type == "cpu" else prefetched(batches)

    def loss_key(self, settings: HeadFitting) -> str:
        """Stands for what this context adds to the loss of a model with these settings, and to how it is chosen."""
        costs = self.costs if settings.transport_weight else {}
        rounded = {name: values.round(3).tolist() for name, values in costs.items()}
        return make_key(rounded, self.uneven, self.precision)
