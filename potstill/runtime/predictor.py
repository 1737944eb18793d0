"""From image files to labels: each thread decodes a few images and runs the model on them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, chain, compress, islice
from typing import Any

import numpy as np

from potstill.data.images import ImageSource, decode
from potstill.data.parallel import parallel_map
from potstill.data.photos import Photos
from potstill.errors import BadInput, PotstillError, UnreadableImage
from potstill.locations import Location
from potstill.outputs import PathLike
from potstill.predictions import Predictions, Scores, answers_of, applies, is_unfamiliar, is_withheld, join_scores
from potstill.progress import progress
from potstill.runtime.inputs import Inputs, Item, Sample, TableOptions, expand, fetched, path_of
from potstill.runtime.ranges import marked
from potstill.runtime.runner import Runner
from potstill.spec import UNFAMILIAR_NAME, Head, ModelSpec

Row = dict[str, Any]
ADD_EMBEDDING = "Run its recipe with --set student.embedding=true."


class Predictor:
    """A loaded model. It may be shared between threads."""

    def __init__(self, spec: ModelSpec, runner: Runner, model_id: str | None = None) -> None:
        self.spec = spec
        self.runner = runner
        self.model_id = model_id
        self._score_columns = {head.name: [f"{head.name}.{name}" for name in head.classes] for head in spec.heads}

    def columns(self, scores: bool = True, embeddings: bool = False) -> list[str]:
        """The keys of a row, in order. `scores` includes a key for each class, and `embeddings` for each embedding."""
        answers = [f"{head.name}{suffix}" for head in self.spec.heads for suffix in ("", "_confidence")]
        columns = ["path", *answers, "error"]
        if scores:
            columns += chain.from_iterable(self._score_columns.values())
        if embeddings:
            columns += self.spec.embeddings
        if self.spec.unfamiliar:
            columns.append(UNFAMILIAR_NAME)
        return columns

    def require_embeddings(self) -> None:
        """Raise `BadInput` unless the model has an embedding."""
        if not self.spec.embeddings:
            raise BadInput(f"The model has no embedding. {ADD_EMBEDDING}")

    def pixels(self, source: ImageSource) -> np.ndarray:
        """One image as this model takes it: (size, size, 3) uint8. Raises `UnreadableImage`."""
        wanted = self.spec.input
        return decode(source, wanted.size, wanted.pad, wanted.white, wanted.resizing)

    def predict(
        self, inputs: Inputs, embeddings: bool = False, *, keep: Sequence[str] = (), root: PathLike | None = None
    ) -> list[Row]:
        """One row per image, in input order. An unreadable image gets an `error`, and None for everything else.

        `embeddings` adds `embedding`, a float32 unit vector, and `same_room` if the model has that output.
        Of a table or frame, `keep` names columns to carry into the rows, and `root` is where its paths start from.
        """
        return list(self.stream(inputs, embeddings, keep=keep, root=root))

    def stream(
        self, inputs: Inputs, embeddings: bool = False, *, keep: Sequence[str] = (), root: PathLike | None = None
    ) -> Iterator[Row]:
        """The rows of `predict` as they become ready, in constant memory."""
        if embeddings:
            self.require_embeddings()
        options = TableOptions.of(keep, root)
        options.among(self.columns(embeddings=embeddings))
        return self.label_all(expand(inputs, options), embeddings=embeddings)

    def label_all(self, sources: Iterator[Item], embeddings: bool = False, by_class: bool = True) -> Iterator[Row]:
        """Yield a row per image, using all threads. `sources` hold no folders; the rest is as for `label_batch`."""
        failures: list[PotstillError] = []

        def until_failure() -> Iterator[Item]:
            try:
                yield from sources
            except PotstillError as error:  # The images before a damaged shard still get their rows.
                failures.append(error)

        yield from self._label_in_batches(fetched(until_failure()), embeddings, by_class)
        if failures:
            raise failures[0]

    def _label_in_batches(self, sources: Iterator[Item], embeddings: bool, by_class: bool) -> Iterator[Row]:
        runner = self.runner
        label = partial(self.label_batch, embeddings=embeddings, by_class=by_class)
        first = list(islice(sources, runner.batch_size * runner.callers))
        if len(first) <= 1:
            yield from label(first, exclusive=True)
            return
        # Even a handful of images is spread over all threads.
        size = math.ceil(len(first) / runner.callers)
        for rows in parallel_map(label, batched(chain(first, sources), size), runner.callers):
            yield from rows

    def score(self, photos: Photos) -> Predictions:
        """The scores of photos that were found readable, decoded as this model takes them."""

        def pixels_of(path: Location) -> np.ndarray:
            try:
                return self.pixels(path)
            except UnreadableImage as error:
                raise BadInput(f"{path} can no longer be read ({error}). Run the command again.") from error

        def score_chunk(paths: Sequence[Location]) -> Scores:
            scores = self.runner.run(np.stack([pixels_of(path) for path in paths]))
            advance(len(paths))
            return scores

        batches = batched(photos.paths, self.runner.batch_size)
        with progress("Scoring images", len(photos)) as advance:
            scores = join_scores(parallel_map(score_chunk, batches, self.runner.callers))
        return Predictions(photos.ids, self.spec.heads, scores)

    def label_batch(
        self, sources: Sequence[Item], exclusive: bool = False, embeddings: bool = False, by_class: bool = True
    ) -> list[Row]:
        """Decode these images and run the model once, on the calling thread. `exclusive` is as for `Runner.run`.

        `embeddings` adds those that the model has. Without `by_class` the rows lack each class's score, since with many
        classes it costs more to write those than to run a small model.
        """
        size = self.spec.input.size
        empty = dict.fromkeys(self.columns(by_class, embeddings)[1:])
        rows = [_start_of_row(source) | empty for source in sources]
        pixels = np.empty((len(sources), size, size, 3), np.uint8)
        readable: list[Row] = []
        with marked("decode"):
            for row, source in zip(rows, sources, strict=True):
                try:
                    pixels[len(readable)] = self.pixels(source.image() if isinstance(source, Sample) else source)
                    readable.append(row)
                except UnreadableImage as error:
                    row["error"] = str(error)
        if readable:
            with marked("model"):
                scores = self.runner.run(pixels[: len(readable)], exclusive)
            self._fill_rows(readable, scores, embeddings, by_class)
        return rows

    def _fill_rows(self, rows: list[Row], scores: Scores, embeddings: bool, by_class: bool) -> None:
        """Write a batch's answers into its rows. An image with a NaN in any output gets an error instead."""
        finite = np.all([np.isfinite(values).all(axis=1) for values in scores.values()], axis=0)
        decisions = {head.name: answers_of(head, scores) for head in self.spec.heads}
        for head in self.spec.heads:
            for image in np.flatnonzero(finite & applies(head, self.spec.heads, decisions)):
                class_scores = scores[head.name][image]
                rows[image] |= _answer(head, class_scores, decisions[head.name][image])
                if by_class:
                    rows[image] |= zip(self._score_columns[head.name], class_scores.tolist(), strict=True)
            for image in np.flatnonzero(is_withheld(head, scores)) if head.multi else ():
                rows[image] |= {head.name: None, f"{head.name}_confidence": None}  # An empty list says "no class".
        if self.spec.unfamiliar:
            for row, flag in compress(zip(rows, is_unfamiliar(scores).tolist(), strict=True), finite):
                row[UNFAMILIAR_NAME] = flag
        for name in self.spec.embeddings if embeddings else ():
            for image in np.flatnonzero(finite):
                rows[image][name] = scores[name][image]
        for image in np.flatnonzero(~finite):
            rows[image]["error"] = f"the model gave NaN in {self.runner.setup.precision}; use --precision fp32"


def _start_of_row(source: Item) -> Row:
    return {"path": path_of(source), **source.cells} if isinstance(source, Sample) else {"path": path_of(source)}


def _answer(head: Head, scores: np.ndarray, chosen: np.ndarray) -> Row:
    picks = sorted(np.flatnonzero(chosen).tolist(), key=lambda column: -scores[column])
    labels = [head.classes[column] for column in picks]
    if head.multi:
        return {head.name: labels, f"{head.name}_confidence": scores[picks].tolist()}
    return {head.name: next(iter(labels), None), f"{head.name}_confidence": float(scores.max())}
