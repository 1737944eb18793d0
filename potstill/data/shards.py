"""Images packed with their labels: WebDataset's tar files, and Parquet files as Hugging Face writes them."""

import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from potstill.data.frames import Cells, class_names, with_class_names
from potstill.data.image_names import is_image_file, is_image_name
from potstill.errors import BadInput
from potstill.locations import Location, files_under, is_hidden
from potstill.locations.archives import TAR_SUFFIXES, Archive, Member, naming_damage
from potstill.locations.parquet import image_column, open_parquet, parquet_rows

_SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_SHARDS = 1_000_000
# A data set's folder may hold a few pictures for its README.
_MOST_LOOSE_IMAGES = 16
LABEL_SUFFIXES = ("cls", "cls2", "class", "label", "labels", "tags", "txt", "json", "id", "index")
"""Of the files that may lie beside an image in a tar file, and say what it shows."""
_MOST_LABEL_BYTES = 2**20


def find_shards(source: Location) -> list[Archive]:
    """The tar and Parquet files that a file, a folder or a pattern names. A Parquet file may be a plain table."""
    if isinstance(source, Member) and not source.inner and is_shard(source):
        if not _is_pattern(source.archive.file):
            return [source.archive]
        source = source.archive.file
    if _is_pattern(source):
        files = _matching(source)
    elif source.is_dir():
        files = _shards_in(source)
    else:
        files = [source] if is_shard(source) and (not isinstance(source, Path) or source.is_file()) else []
    return [Archive(file) for file in files]


def is_shard(file: Location) -> bool:
    """Whether a name ends as that of a tar or Parquet file."""
    return file.name.lower().endswith(_SHARD_SUFFIXES)


def is_parquet(shard: Archive) -> bool:
    """Whether a shard is a Parquet file, and not a tar file."""
    return shard.file.suffix.lower() == ".parquet"


def holds_images(shard: Archive) -> bool:
    """Whether it is a tar file, or a Parquet file with a column of images."""
    if not is_parquet(shard):
        return True
    with opened_parquet(shard) as parquet:
        return image_column(parquet, str(shard.file)) is not None


@contextmanager
def opened_parquet(shard: Archive) -> Iterator[Any]:
    """Yield pyarrow's reader of a Parquet file. Damage that it meets becomes an error that names the file."""
    path = shard.path
    with naming_damage(shard.file), open_parquet(path) as parquet:
        yield parquet


def label_columns(parquet: Any) -> list[str]:
    """A Parquet file's columns, without pandas' index."""
    return [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]


def parquet_cells(parquet: Any, columns: list[str], at_once: int = 1024) -> Iterator[Cells]:
    """These columns of each row, with class names where Hugging Face has numbered them."""
    described = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    names = class_names(described.get("info", {}).get("features", {}))
    return (with_class_names(cells, names) for cells in parquet_rows(parquet, columns, at_once))


def tar_images(shard: Archive) -> list[Member]:
    """The images of a tar file, in its own order."""
    files = (Member(shard, name) for name in shard.contents.sizes if not any(map(is_hidden, name.split("/"))))
    return [
        file for file in files if is_image_name(file.inner) or (not _is_label_file(file.inner) and is_image_file(file))
    ]


def tar_cells(shard: Archive, images: list[Member]) -> Iterator[Cells]:
    """For each image, what the files of the same name say: `1.cls` gives the cell `cls`, and `1.json` its keys."""
    for names in label_files(shard, images):
        yield {column: value for name in names for column, value in _said_by(Member(shard, name)).items()}


def label_files(shard: Archive, images: list[Member]) -> Iterator[list[str]]:
    """For each image, the names of the files that label it. None of them is read."""
    by_stem = defaultdict(list)
    for name in shard.contents.sizes:
        if _is_label_file(name):
            stem = name.rpartition(".")[0]
            by_stem[stem].append(name)
            if (key := _sample_key(name)) != stem:
                by_stem[f"{key}.*"].append(name)
    images_by_key: dict[str, int] = defaultdict(int)
    for image in images:
        images_by_key[_sample_key(image.inner)] += 1
    for image in images:
        key = _sample_key(image.inner)
        names = by_stem.get(image.inner.rpartition(".")[0], [])
        # WebDataset ends a key at the first dot, as in `1.input.jpg`. Other names have dots of their own.
        if not names and images_by_key[key] == 1:
            names = by_stem.get(key, []) + by_stem.get(f"{key}.*", [])
        yield names


def _is_label_file(name: str) -> bool:
    return name.rpartition(".")[2].lower() in LABEL_SUFFIXES


def _sample_key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _said_by(file: Member) -> Cells:
    column = file.inner.rpartition(".")[2].lower()
    with naming_damage(file):
        content = file.content(_MOST_LABEL_BYTES)
    try:
        text = content.decode("utf-8-sig").strip()
        value = json.loads(text) if column == "json" else text
    except (ValueError, RecursionError) as error:
        kind = "JSON" if column == "json" else "UTF-8 text"
        raise BadInput(f"{file} is not {kind}. Write this shard again.") from error
    return value if isinstance(value, dict) else {column: value}


def _is_pattern(source: Location) -> bool:
    if not is_shard(source) or not ("*" in source.name or _RANGE.search(source.name)):
        return False
    return not (isinstance(source, Path) and source.exists())


def _matching(pattern: Location) -> list[Location]:
    """The files of `shard-{000..099}.tar`, all of which must exist, or of `train-*.parquet`."""
    if numbers := _RANGE.search(pattern.name):
        first, last = numbers.groups()
        if not 0 <= int(last) - int(first) < _MOST_SHARDS:
            raise BadInput(f"{pattern} must count upwards, and name at most {_MOST_SHARDS:,} files. Correct the range.")
        counted = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
        files = [pattern.parent / pattern.name.replace(numbers[0], number, 1) for number in counted]
        if missing := next((file for file in files if isinstance(file, Path) and not file.is_file()), None):
            raise BadInput(f"{missing} does not exist. Correct the range in {pattern.name}.")
        return files
    beside = pattern.parent.iterdir() if pattern.parent.is_dir() else ()
    if files := [file for file in beside if fnmatch.fnmatchcase(file.name, pattern.name) and not is_hidden(file.name)]:
        return sorted(files, key=lambda file: file.name)
    raise BadInput(f"No file matches {pattern}. Check the path.")


def _shards_in(folder: Location) -> list[Location]:
    """None if it is a folder of images, which its first few files show."""
    shards, images, has_readme = [], 0, False
    for file in files_under(folder):
        has_readme = has_readme or file.name == "README.md"
        if is_shard(file):
            shards.append(file)
        elif is_image_name(file.name) and (images := images + 1) > _MOST_LOOSE_IMAGES:
            return []
    if tars := [file for file in shards if file.suffix.lower() != ".parquet"]:
        shards = tars  # img2dataset writes a table beside each tar file, which repeats what that holds.
    if not shards or (images and not has_readme):
        return []
    # A Parquet file beside a few images may be their label table.
    return shards if not images or holds_images(Archive(shards[0])) else []
