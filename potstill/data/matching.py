"""Finding the files that a table's cells name, also where they are spelled otherwise or have moved."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from potstill.data.image_names import is_image_name
from potstill.data.readings import AmbiguousData, Reading
from potstill.data.split_names import split_within
from potstill.errors import BadInput
from potstill.locations import Location, files_under, is_url, locate_in, names_below
from potstill.locations.web import WebUrl
from potstill.spec import name_key

_ABSOLUTE = re.compile(r"/|~/|[a-z]:/|[a-z][a-z0-9+-]+://", re.IGNORECASE)
# Label Studio puts this before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
# For more folders than this, one listing of a bucket is quicker than one for each.
_MOST_LISTINGS = 16
_AS_WRITTEN = 10**6


@dataclass(frozen=True)
class _Group:
    """Cells that must lie side by side: those that name one folder, in rows of one split."""

    folder: str
    split: str | None


class _Names:
    """Files by their names, which may be given in another letter case or Unicode form, or without an extension."""

    def __init__(self, files: Iterable[Location]) -> None:
        self._exact: dict[str, list[Location]] = defaultdict(list)
        for file in files:
            self._exact[file.name].append(file)

    @cached_property
    def _loose(self) -> dict[str, list[Location]]:
        loose = defaultdict(list)
        for name, files in self._exact.items():
            keys = {_loose_key(name)}
            if is_image_name(name):
                stem = _loose_key(name).rpartition(".")[0]
                keys |= {stem, _number_key(stem)}
            for key in keys:
                loose[key] += files
        return loose

    def find(self, name: str, is_upload: bool = False) -> list[Location]:
        if name in self._exact:
            return self._exact[name]
        key = _loose_key(unquote(name))
        spellings = (_loose_key(name), key, _number_key(key), _UPLOAD_PREFIX.sub("", key) if is_upload else key)
        return next((self._loose[spelling] for spelling in spellings if spelling in self._loose), [])


class FileFinder:
    """Finds files in and below one folder. Each folder is listed once, and all of them only if a path leads nowhere."""

    def __init__(self, top: Location, is_root: bool = False, files: Sequence[Location] | None = None) -> None:
        self.top = top
        self.is_root = is_root
        """Whether the user named this folder. Then it may also hold copies of what URLs name."""
        self._files = files
        self._listings: dict[Location, _Names] = {}

    def find(
        self, source: Location, start: Location, cells: Sequence[str], splits: Sequence[str | None]
    ) -> list[Location | None]:
        """The file that each cell of the table `source` names, or None. Paths start from the folder `start`.

        A row's split decides between files of one name. Raises `BadInput` if several still fit.
        """
        if isinstance(self.top, WebUrl) and self._files is None:
            return [None] * len(cells)
        places = [(_Group(folder, split), name) for (folder, name), split in zip(map(_cut, cells), splits, strict=True)]
        groups: dict[_Group, dict[str, None]] = defaultdict(dict)
        for group, name in places:
            if self.is_root or "://" not in group.folder:
                groups[group][name] = None
        if len(groups) > _MOST_LISTINGS and not isinstance(self.top, Path):
            self._list_all()
        found = {group: self._beside(source, start, group, names) for group, names in groups.items()}
        merits = {group: _AS_WRITTEN for group in groups if found[group]}
        some_are_in_place = bool(merits)
        for group in [group for group in groups if not found[group]]:
            merits[group], found[group] = self._elsewhere(source, start, group, groups[group], some_are_in_place)
        if any(merit < _AS_WRITTEN for merit in merits.values()):
            _keep_best_claims(source, found, merits)
        return [found[group].get(name) if group in found else None for group, name in places]

    def _beside(self, source: Location, start: Location, group: _Group, names: Iterable[str]) -> dict[str, Location]:
        """The files in the very folder that the cells name."""
        if "://" in group.folder:
            return {}
        folder = locate_in(start, group.folder) if group.folder else start
        if folder not in self._listings:
            self._listings[folder] = _Names(_files_in(folder))
        found = {}
        for name in names:
            files = self._listings[folder].find(name)
            if len(files) > 1:
                raise _several_fit(source, name, files)
            if files:
                found[name] = files[0]
        return found

    def _elsewhere(
        self, source: Location, start: Location, group: _Group, names: Iterable[str], some_are_in_place: bool
    ) -> tuple[int, dict[str, Location]]:
        """The files in the folders whose paths end most like the cells', and the length of that ending."""
        wanted = [_loose_key(unquote(part)) for part in group.folder.split("/") if part not in ("", ".", "..")]
        is_foreign = bool(_ABSOLUTE.match(group.folder)) or group.folder.startswith("..")
        inside = [_loose_key(part) for part in names_below(self.top, start)]
        is_upload = "upload" in wanted
        fitting = {name: self._everything.find(name, is_upload) for name in names}
        merits = {}
        for folder in {file.parent for files in fitting.values() for file in files}:
            parts = names_below(self.top, folder)
            keys = [_loose_key(part) for part in parts]
            shared = _shared_ending(wanted, keys)
            # A relative path's folder may have been cut or lengthened. Another name, though, is another folder.
            may_move = shared == min(len(wanted), len(keys)) and not some_are_in_place
            splits = {_last_split([*inside, *wanted]), _last_split(keys)} - {None}
            if keys == inside + wanted or ((is_foreign or may_move) and len(splits) < 2):
                merits[folder] = (shared, group.split is not None and group.split == _last_split(parts))
        best = max(merits.values(), default=(0, False))
        fitting = {name: [file for file in files if merits.get(file.parent) == best] for name, files in fitting.items()}
        return best[0], _one_each(source, {name: files for name, files in fitting.items() if files}, best[0])

    @cached_property
    def _everything(self) -> _Names:
        return _Names(self._list_all())

    def _list_all(self) -> Sequence[Location]:
        if self._files is None:
            try:
                self._files = list(files_under(self.top)) if self.top.is_dir() else []
            except (OSError, BadInput):  # One may be allowed to read files, and not to list them.
                self._files = []
            by_folder = defaultdict(list)
            for file in self._files:
                by_folder[file.parent].append(file)
            self._listings |= {folder: _Names(files) for folder, files in by_folder.items()}
        return self._files


def _cut(cell: str) -> tuple[str, str]:
    """The folder that a cell names, and the file."""
    path = cell.partition("?")[0] if is_url(cell) else cell.replace("\\", "/")
    folder, slash, name = path.rpartition("/")
    return folder + slash, name


def _loose_key(name: str) -> str:
    key = unicodedata.normalize("NFC", name.partition("?")[0]).casefold().strip().replace(" ", "_")
    return key.removesuffix(".jpeg") + ".jpg" if key.endswith(".jpeg") else key


def _number_key(stem: str) -> str:
    """A spreadsheet turns the id `0017` into `17`, and pandas into `17.0`."""
    number = name_key(stem)
    return f"/{number.lstrip('0')}" if number.isdecimal() else stem


def _shared_ending(one: Sequence[str], other: Sequence[str]) -> int:
    most = min(len(one), len(other))
    return next((count for count in range(most) if one[-1 - count] != other[-1 - count]), most)


def _last_split(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_within, reversed(folders))), None)


def _files_in(folder: Location) -> list[Location]:
    try:
        entries = folder.iterdir() if folder.is_dir() else ()
        return [entry for entry in entries if is_image_name(entry.name) or entry.is_file()]
    except (OSError, BadInput):
        return []


def _one_each(source: Location, fitting: dict[str, list[Location]], shared: int) -> dict[str, Location]:
    """Where several files fit a name, those in the only folder that has all the names."""
    unclear = next((name for name, files in fitting.items() if len(files) > 1), None)
    if unclear is None:
        return {name: files[0] for name, files in fitting.items()}
    counts = Counter(folder for files in fitting.values() for folder in {file.parent for file in files})
    complete = [folder for folder, count in counts.items() if count == len(fitting)]
    if len(complete) == 1 and len(counts) > 1:
        kept = {name: [file for file in files if file.parent == complete[0]] for name, files in fitting.items()}
        return _one_each(source, kept, shared)
    roots = list(dict.fromkeys(file.parent for file in fitting[unclear]))
    if len(roots) == 1:
        raise _several_fit(source, unclear, fitting[unclear])
    for _ in range(shared):
        roots = [root.parent for root in roots]
    raise AmbiguousData(
        f"{source} names {unclear!r}, and several folders have such a file. Say which one holds the table's images:",
        source,
        [Reading(f"The images are in {root}", root=str(root)) for root in roots],
    )


def _several_fit(source: Location, name: str, files: list[Location]) -> BadInput:
    return BadInput(f"{source} names {name!r}, which fits both {files[0]} and {files[1]}. Write the file's whole name.")


def _keep_best_claims(source: Location, found: dict[_Group, dict[str, Location]], merits: dict[_Group, int]) -> None:
    """A file belongs to the path that fits it best. Another folder's file of that name is missing."""
    owners: dict[Location, _Group] = {}
    for group in sorted(found, key=lambda group: -merits[group]):
        for name, file in list(found[group].items()):
            owner = owners.setdefault(file, group)
            if _loose_key(owner.folder) == _loose_key(group.folder) or merits[group] == _AS_WRITTEN:
                continue
            if merits[owner] == merits[group]:
                first, second = (folder.rpartition("@")[2] + name for folder in (owner.folder, group.folder))
                raise BadInput(
                    f"{source} names {first} and {second}, and only {file} fits either. "
                    "Keep their folders when you copy the images, or correct the paths."
                )
            del found[group][name]
