"""Cutting a job's inputs into parts, each of which one worker turns into one Parquet file."""

import hashlib
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any

from potstill.data.shards import find_shards, holds_images
from potstill.locations import VirtualPath, as_text, locate, locate_in
from potstill.runtime.inputs import Item, Sample, TableOptions, images_at, is_one_image, path_of


@dataclass(frozen=True)
class Part:
    """A shard, or a list of images. It can be sent to another machine, and holds no image itself."""

    name: str
    """Of its Parquet file: its place among the parts, and a hash of which images it has."""
    packed: bytes

    def images(self, options: TableOptions) -> Iterator[Item]:
        """Its images, in order."""
        content = pickle.loads(zlib.decompress(self.packed))
        if isinstance(content, str):
            return iter(images_at(content, options))
        return (
            Sample(locate_in(Path(), source) if is_address else source, path, cells)
            for is_address, source, path, cells in content
        )


def cut_into_parts(places: Sequence[str], options: TableOptions, images_per_part: int) -> Iterator[Part]:
    """Each shard that holds images is a part, which only its worker opens. All other images are listed here."""
    for number, (identity, content) in enumerate(_contents(places, options, images_per_part)):
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        yield Part(f"part-{number:07}-{digest}.parquet", zlib.compress(pickle.dumps(content), 1))


def _contents(places: Sequence[str], options: TableOptions, images_per_part: int) -> Iterator[tuple[Any, Any]]:
    """For each part: what its rows will say of their images, and what leads to those, perhaps with credentials."""
    may_ask = len(places) == 1

    def shards_at(place: str) -> list[Any]:
        shards = [] if is_one_image(place, may_ask) else find_shards(locate(place))
        return [shard.file for shard in shards] if shards and holds_images(shards[0]) else []

    for are_shards, found in groupby(((place, shards_at(place)) for place in places), lambda pair: bool(pair[1])):
        if are_shards:
            yield from ((str(file), as_text(file)) for _, files in found for file in files)
            continue
        images = chain.from_iterable(images_at(place, options, may_ask) for place, _ in found)
        for entries in batched(_entries(images), images_per_part):
            yield [entry[2:] for entry in entries], entries


def _entries(images: Iterable[Item]) -> Iterator[tuple[bool, Any, str | None, dict[str, Any]]]:
    for image in images:
        source, cells = (image.source, image.cells) if isinstance(image, Sample) else (image, {})
        is_address = isinstance(source, VirtualPath)
        yield is_address, as_text(source) if isinstance(source, Path | VirtualPath) else source, path_of(image), cells
