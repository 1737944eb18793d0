"""What every training step works with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from potstill.config import AugmentSettings, HeadFitting
from potstill.store import Store, make_key
from potstill.training.distributed import DistributedContext

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger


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

    @property
    def batch_size(self) -> int:
        """The number of images in a pass without gradients."""
        return 64 if self.device.type == "cuda" else 16

    def loss_key(self, settings: HeadFitting) -> str:
        """Stands for what this context adds to the loss of a model with these settings, and to how it is chosen."""
        costs = self.costs if settings.transport_weight else {}
        return make_key({name: values.round(3).tolist() for name, values in costs.items()}, self.uneven)
