"""The folder of a job's Parquet files, on a shared disk or in a bucket. A file that is there is whole."""

import json
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from potstill.errors import BadInput, CannotMeasure, first_few, require_extra
from potstill.locations import is_hidden, locate
from potstill.locations.buckets import DRIVERS, BucketUrl

_RECORD_FILE = ".potstill-job.json"


@dataclass(frozen=True)
class PartsFolder:
    """Where a job writes. It can be sent to another machine."""

    address: str

    @classmethod
    def at(cls, place: str) -> "PartsFolder":
        """Raises `BadInput` unless the place is a path or a bucket's URL."""
        location = locate(place)
        if isinstance(location, Path) and not location.is_file():
            return cls(str(location.resolve()))
        if not isinstance(location, BucketUrl) or str(location) != location.address:
            raise BadInput(f"--out {location} cannot hold Parquet files. Give a folder, or an s3:// or gs:// address.")
        require_extra(*DRIVERS[location.address.partition(":")[0]])
        return cls(location.address)

    def finished_parts(self, record: Mapping[str, Any], names: Collection[str]) -> set[str]:
        """Start the job that has this record and these parts, or go on with it. Raises `BadInput` for another job's."""
        advice = "Give --out another folder, or delete this one."
        with self._files() as (files, root):
            found = {PurePosixPath(path).name for path in files.ls(root, detail=False)} if files.exists(root) else set()
            present = {name for name in found if not is_hidden(name)}
            if _RECORD_FILE not in found:
                if present:
                    raise BadInput(f"{self.address} holds files that `predict --ray` did not write. {advice}")
                with self.writing(_RECORD_FILE) as partial:
                    partial.write_text(json.dumps(record))
                return set()
            earlier = json.loads(files.cat_file(f"{root}/{_RECORD_FILE}"))
        for key, value in record.items():
            if earlier.get(key) != value:
                raise BadInput(f"{self.address} was written with {key} {earlier.get(key)}, not {value}. {advice}")
        if others := sorted(name for name in present - set(names) if name.endswith(".parquet")):
            raise BadInput(
                f"The inputs have changed, so {self.address} would hold some images twice, or wrongly. Give --out "
                f"another folder, or delete the {len(others):,} parts that no longer fit: {first_few(others, 3)}."
            )
        return present & set(names)

    def is_shared(self) -> bool:
        """Whether this machine sees the folder in which the job was started."""
        with self._files() as (files, root):
            return bool(files.exists(f"{root}/{_RECORD_FILE}"))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local scratch file, which appears in the folder under this name once it is whole."""
        with tempfile.TemporaryDirectory() as scratch:
            yield (partial := Path(scratch) / name)
            with self._files() as (files, root):
                # An upload is whole or absent by itself. On a disk, only renaming is.
                first = name if "://" in self.address else f".{uuid.uuid4().hex}.partial"
                files.put_file(str(partial), f"{root}/{first}")
                if first != name:
                    Path(root, first).replace(Path(root, name))

    @contextmanager
    def _files(self) -> Iterator[tuple[Any, str]]:
        if "://" not in self.address:
            yield fsspec.filesystem("file", auto_mkdir=True), self.address
            return
        try:
            yield fsspec.url_to_fs(self.address, use_listings_cache=False)
        except BadInput:
            raise
        except Exception as error:  # Only its kind is told, since a store's message can repeat the key that it refused.
            kind = type(error).__name__
            raise CannotMeasure(f"{self.address} cannot be written ({kind}). Check it, and your access.") from None
