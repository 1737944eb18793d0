"""From image files to labels: each thread decodes a few images and runs the model on them."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from potstill.data.images import ImageSource, decode, find_images
from potstill.data.parallel import chunks, parallel_map
from potstill.data.photos import Photos
from potstill.errors import BadInput, UnreadableImage
from potstill.predictions import Predictions, Scores, applies, decide, join_scores
from potstill.progress import progress
from potstill.runtime.ranges import marked
from potstill.runtime.runner import Runner
from potstill.spec import EMBEDDING_NAME, Head, ModelSpec

Row = dict[str, Any]
Inputs = ImageSource | Iterable[ImageSource]


def expand(inputs: Inputs) -> Iterator[ImageSource]:
    """The images in `inputs`, lazily: one image, a batch array, a folder, or any iterable of images and folders."""
    if hasattr(inputs, "ndim"):
        is_one = inputs.ndim in (2, 3)  # One dimension is a column of paths, and four are a batch.
    else:
        is_one = isinstance(inputs, str | bytes | bytearray | io.IOBase) or not isinstance(inputs, Iterable)
    items: Any = [inputs] if is_one else inputs
    for item in items:
        if isinstance(item, str | os.PathLike) and str(item) and os.path.isdir(item):  # noqa: PTH112
            yield from find_images(Path(item))
        else:
            yield item


class Predictor:
    """A loaded model. It may be shared between threads."""

    def __init__(self, spec: ModelSpec, runner: Runner, model_id: str | None = None) -> None:
        self.spec, self.runner, self.model_id = spec, runner, model_id
        self._score_columns = {head.name: [f"{head.name}.{name}" for name in head.classes] for head in spec.heads}

    def columns(self, scores: bool = True) -> list[str]:
        answers = [f"{head.name}{suffix}" for head in self.spec.heads for suffix in ("", "_confidence")]
        return ["path", *answers, "error", *(chain(*self._score_columns.values()) if scores else ())]

    def pixels(self, source: ImageSource) -> np.ndarray:
        """One image as this model takes it: (size, size, 3) uint8. Raises `UnreadableImage`."""
        return decode(source, self.spec.input.size, self.spec.input.pad, self.spec.input.white)

    def predict(self, inputs: Inputs) -> list[Row]:
        """One row per image, in input order. An unreadable image gets an `error`, and None for everything else."""
        return list(self.stream(inputs))

    def stream(self, inputs: Inputs, embeddings: bool = False) -> Iterator[Row]:
        """The rows of `predict` as they become ready, in constant memory. `embeddings` adds `same_room` to them."""
        return self.label_all(expand(inputs), embeddings=embeddings)

    def label_all(
        self, sources: Iterator[ImageSource], embeddings: bool = False, by_class: bool = True
    ) -> Iterator[Row]:
        """`sources` hold no folders. The options are those of `label_batch`."""
        runner, label = self.runner, partial(self.label_batch, embeddings=embeddings, by_class=by_class)
        first = list(islice(sources, runner.batch_size * runner.callers))
        if len(first) <= 1:
            yield from label(first, alone=True)
            return
        # Even a handful of images is spread over all threads.
        size = -(-len(first) // runner.callers)
        for rows in parallel_map(label, chunks(chain(first, sources), size), runner.callers):
            yield from rows

    def score(self, photos: Photos) -> Predictions:
        """The scores of photos that were found readable, decoded as this model takes them."""

        def pixels_of(path: Path) -> np.ndarray:
            try:
                return self.pixels(path)
            except UnreadableImage as error:
                raise BadInput(f"{path} can no longer be read ({error}). Run the command again.") from error

        def score_chunk(paths: list[Path]) -> Scores:
            scores = self.runner.run(np.stack([pixels_of(path) for path in paths]))
            advance(len(paths))
            return scores

        batches = chunks(photos.paths, self.runner.batch_size)
        with progress("Scoring images", len(photos)) as advance:
            scores = join_scores(parallel_map(score_chunk, batches, self.runner.callers))
        return Predictions(photos.ids, self.spec.heads, scores)

    def label_batch(
        self, sources: Sequence[ImageSource], alone: bool = False, embeddings: bool = False, by_class: bool = True
    ) -> list[Row]:
        """Decode these images and run the model once, on the calling thread. `alone` is as for `Runner.run`.

        Without `by_class` the rows lack each class's score, which with many classes costs more than a small model.
        """
        size, empty = self.spec.input.size, dict.fromkeys(self.columns(by_class))
        rows = [empty | {"path": os.fspath(s) if isinstance(s, str | os.PathLike) else None} for s in sources]
        pixels = np.empty((len(sources), size, size, 3), np.uint8)
        readable: list[Row] = []
        with marked("decode"):
            for row, source in zip(rows, sources, strict=True):
                try:
                    pixels[len(readable)] = self.pixels(source)
                    readable.append(row)
                except UnreadableImage as error:
                    row["error"] = str(error)
        if readable:
            with marked("model"):
                scores = self.runner.run(pixels[: len(readable)], alone)
            finite = np.all([np.isfinite(values).all(axis=1) for values in scores.values()], axis=0)
            answers = {head.name: decide(head, scores[head.name]) for head in self.spec.heads}
            for head in self.spec.heads:
                for at in np.flatnonzero(finite & applies(head, self.spec.heads, answers)):
                    readable[at] |= _answer(head, scores[head.name][at], answers[head.name][at])
                    if by_class:
                        readable[at] |= zip(self._score_columns[head.name], scores[head.name][at].tolist(), strict=True)
            if embeddings and EMBEDDING_NAME in scores:
                for row, embedding in zip(readable, scores[EMBEDDING_NAME], strict=True):
                    row[EMBEDDING_NAME] = embedding
            for at in np.flatnonzero(~finite):
                readable[at]["error"] = f"the model gave NaN in {self.runner.setup.precision}; use --precision fp32"
        return rows


def _answer(head: Head, scores: np.ndarray, chosen: np.ndarray) -> Row:
    picks = sorted(np.flatnonzero(chosen).tolist(), key=lambda at: -scores[at])
    labels = [head.classes[at] for at in picks]
    if head.multi:
        return {head.name: labels, f"{head.name}_confidence": scores[picks].tolist()}
    return {head.name: next(iter(labels), None), f"{head.name}_confidence": float(scores.max())}
