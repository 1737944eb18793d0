"""What runs on each of a cluster's workers: one loaded model, which labels one part after another."""

import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from potstill.errors import BadInput, PotstillError
from potstill.runtime.cluster.folder import PartsFolder
from potstill.runtime.cluster.parts import Part
from potstill.runtime.inputs import TableOptions
from potstill.runtime.loading import load
from potstill.runtime.parquet_writing import column_types, parquet_writer
from potstill.runtime.predictor import Predictor
from potstill.runtime.tally import Tally
from potstill.store import Store


@dataclass(frozen=True)
class Job:
    """All that a worker needs to know, beside its parts."""

    model_key: str
    model_files: Callable[[], Mapping[str, bytes]]
    """Fetches the model from the process that started the job, so workers need no access to where it lies."""
    running: Mapping[str, Any]
    """The options of `load`."""
    out: PartsFolder
    working_folder: str
    local_inputs: tuple[str, ...]
    """Paths that each worker must be able to see."""
    keep: tuple[str, ...]
    root: str | None
    scores: bool
    embeddings: bool


@dataclass(frozen=True)
class Labelled:
    """What a worker says of a finished part."""

    counts: Counter[tuple[str, ...]]
    """Those of its `Tally`."""
    setup: str
    seconds: float


class Worker:
    """Ray Data calls one of these with a batch of parts. It loads the model for its first one."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        """Label the parts. An error for the user is returned too, since Ray would wrap it in pages of traceback."""
        outcomes: list[Labelled | PotstillError] = []
        for name, packed in zip(batch["name"], batch["packed"], strict=True):
            try:
                outcomes.append(self.label(Part(str(name), bytes(packed))))
            except PotstillError as error:
                outcomes.append(error)
            except OSError as error:
                outcomes.append(BadInput(f"On a worker: {error}. Check the path, its permissions and the disk space."))
        return {"outcome": [pickle.dumps(outcome) for outcome in outcomes]}

    def label(self, part: Part) -> Labelled:
        """Write a part's Parquet file. Doing so again gives the same file."""
        job, predictor = self.job, self._predictor
        options, tally = TableOptions.of(job.keep, job.root), Tally(predictor.spec)
        columns = options.among(predictor.columns(job.scores, job.embeddings))
        types = column_types(predictor.spec, options.keep)
        started = time.perf_counter()
        with job.out.writing(part.name) as partial, parquet_writer(partial, columns, types) as write:
            for row in predictor.label_all(part.images(options), job.embeddings, job.scores):
                write(row)
                tally.add(row)
        return Labelled(tally.counts, str(predictor.runner.setup), time.perf_counter() - started)

    @cached_property
    def _predictor(self) -> Predictor:
        job = self.job
        # Rows give their paths as the user did.
        if Path(job.working_folder).is_dir():
            os.chdir(job.working_folder)
        unseen = [place for place in job.local_inputs if not Path(place).exists()]
        if unseen or not job.out.is_shared():
            place = unseen[0] if unseen else job.out.address
            raise BadInput(f"A worker cannot see {place}. Use a bucket, or a disk that every node has at that path.")

        def unpack(folder: Path) -> None:
            for name, content in job.model_files().items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

        predictor = load(Store.shared_or_temporary().entry("copies", job.model_key, unpack), **job.running)
        if job.embeddings:
            predictor.require_embeddings()
        return predictor
