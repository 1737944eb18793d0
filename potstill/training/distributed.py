"""The processes that `torchrun` started. All run the same stages on one store, and the leader's word counts."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from potstill.store import Store

Value = TypeVar("Value")

# The others wait this long while the leader works alone, as it does when it times candidates.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def join(cls) -> "DistributedContext":
        if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
            return cls()
        if not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo" + ",cuda:nccl" * torch.cuda.is_available(), timeout=_PATIENCE)
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, decide: Callable[[], Value]) -> Value:
        """For what depends on timings or rounding, in which the processes could disagree."""
        decided: list[Any] = self.gather(decide() if self.is_main_process else None)
        return decided[0]

    def entry(self, store: Store, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """As `Store.entry`, for a `build` that all processes must run together. Only the leader's files are kept."""
        if self.is_main_process:

            def call_others_and_build(folder: Path) -> None:
                self.gather(None)
                build(folder)

            return self.gather(store.entry(kind, key, call_others_and_build))[0]
        while (finished := self.gather(None)[0]) is None:
            with tempfile.TemporaryDirectory() as scratch:
                build(Path(scratch))
        return finished
