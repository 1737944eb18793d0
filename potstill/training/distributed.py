"""The processes that `torchrun` started. All run the same stages on one store, and the main process decides."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from potstill.errors import BadInput
from potstill.models.devices import choose_device
from potstill.store import Store

# The others wait this long while the main process works alone, as it does when it times candidates.
_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among them. Every process must make the same calls on it, in the same order."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def join(cls) -> "DistributedContext":
        """Connect to the other processes, if `torchrun` has started any."""
        if not torch.distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
            return cls()
        if not torch.distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "cpu:gloo"
            torch.distributed.init_process_group(backend, timeout=_TIMEOUT)
        return cls(
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        )

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that decides, exports and writes."""
        return self.rank == 0

    def device(self, wanted: str) -> torch.device:
        """This process's device, for the recipe's `device`."""
        if ":" in wanted and self.local_world_size > 1:
            raise BadInput(
                f"With `device: {wanted}`, all {self.local_world_size} processes would share one GPU. "
                "Use `cuda`, and choose the cards with CUDA_VISIBLE_DEVICES."
            )
        return choose_device(wanted, self.local_rank)

    def gather[Value](self, value: Value) -> list[Value]:
        """Each process's value, by rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def broadcast[Value](self, decide: Callable[[], Value]) -> Value:
        """What `decide` gives in the main process. For timings and rounding, in which processes could disagree."""
        return self._from_main(decide() if self.is_main_process else None)

    def entry(self, store: Store, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """As `Store.entry`, for a `build` that all processes must run together.

        Only the main process looks into the store, and only its files are kept. It sends the others None when they
        must join a build, and in the end the finished folder.
        """
        if self.is_main_process:

            def build_together(folder: Path) -> None:
                self._from_main(None)
                build(folder)

            return self._from_main(store.entry(kind, key, build_together))
        finished = self._from_main(None)
        if finished is None:
            with tempfile.TemporaryDirectory() as scratch:
                build(Path(scratch))
            finished = self._from_main(None)
        return finished

    def _from_main(self, value: Any) -> Any:
        return self.gather(value)[0]
