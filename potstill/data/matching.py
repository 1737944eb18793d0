"""Finding the files that a table's cells name, also where they are spelled otherwise or have moved."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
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
# A name such as `1.jpg` that more folders have says nothing about where a lost folder went.
_MOST_NAMESAKES = 64

_Match = tuple[int, dict[str, list[Location]]]
"""How many folder names the endings share, and the files that fit each name."""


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
        loose: dict[str, list[Location]] = defaultdict(list)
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
        self._names_by_ending: dict[tuple[str, ...], _Names] = {}
        self._folder_keys: dict[Location, tuple[str, ...]] = {}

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
        is_listed = self._files is not None or len(groups) > _MOST_LISTINGS
        if is_listed and not isinstance(self.top, Path) and not self._listings:
            self._listings = {folder: _Names(files) for folder, files in self._files_by_folder.items()}
        found = {group: self._beside(source, start, group, names) for group, names in groups.items()}
        if lost := [group for group in groups if not found[group]]:
            some_are_in_place = len(lost) < len(groups)
            matches = {group: self._elsewhere(start, group, groups[group], some_are_in_place) for group in lost}
            found |= _shared_out(source, matches, {file for files in found.values() for file in files.values()})
        for group, files in found.items():
            for name in [name for name, file in files.items() if _belongs_to_another(file, name, groups[group])]:
                del files[name]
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

    def _elsewhere(self, start: Location, group: _Group, names: Iterable[str], some_are_in_place: bool) -> _Match:
        """The files of these names in the folders whose paths end most like the cells'."""
        wanted = tuple(_loose_key(unquote(part)) for part in group.folder.split("/") if part not in ("", ".", ".."))
        whole = (*self._keys(start), *wanted)
        is_foreign = bool(_ABSOLUTE.match(group.folder)) or group.folder.startswith("..")

        def fits(file: Location, shared: int) -> bool:
            keys = self._keys(file.parent)
            # A relative path's folder may have been cut or lengthened. Another name, though, is another folder.
            may_move = shared == min(len(wanted), len(keys)) and not some_are_in_place
            splits = {_last_split(whole), _last_split(keys)} - {None}
            return keys == whole or ((is_foreign or may_move) and len(splits) < 2)

        for shared in range(len(wanted), -1, -1):
            ending = wanted[len(wanted) - shared :]
            if ending not in self._files_by_ending:
                continue
            if ending not in self._names_by_ending:
                self._names_by_ending[ending] = _Names(chain.from_iterable(self._files_by_ending[ending]))
            fitting = {}
            for name in names:
                files = self._names_by_ending[ending].find(name, is_upload="upload" in wanted)
                if len(files) <= _MOST_NAMESAKES or not wanted:
                    fitting[name] = [file for file in files if fits(file, shared)]
            of_split = {
                name: [file for file in files if _last_split(self._keys(file.parent)) == group.split]
                for name, files in (fitting.items() if group.split else ())
            }
            if any(fitting.values()):
                return shared, of_split if any(of_split.values()) else fitting
        return 0, {}

    def _keys(self, folder: Location) -> tuple[str, ...]:
        if folder not in self._folder_keys:
            self._folder_keys[folder] = tuple(map(_loose_key, names_below(self.top, folder)))
        return self._folder_keys[folder]

    @cached_property
    def _files_by_folder(self) -> dict[Location, list[Location]]:
        files = self._files
        if files is None:
            try:
                files = list(files_under(self.top)) if self.top.is_dir() else []
            except (OSError, BadInput):  # One may be allowed to read files, and not to list them.
                files = []
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.parent].append(file)
        return by_folder

    @cached_property
    def _files_by_ending(self) -> dict[tuple[str, ...], list[list[Location]]]:
        """Each folder's files, under every ending of the folder's path."""
        by_ending = defaultdict(list)
        for folder, files in self._files_by_folder.items():
            keys = self._keys(folder)
            for length in range(len(keys) + 1):
                by_ending[keys[length:]].append(files)
        return by_ending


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


def _belongs_to_another(file: Location, name: str, names: Container[str]) -> bool:
    """Ids such as `aB` and `Ab`, or `7` and `07`, are two photos if a table has both."""
    if name == file.name or name.startswith(file.stem):
        return False
    return file.name in names or file.stem in names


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


def _shared_out(
    source: Location, matches: dict[_Group, _Match], taken: set[Location]
) -> dict[_Group, dict[str, Location]]:
    """A file belongs to the path that fits it best, so another folder's file of that name is missing."""
    found = {}
    by_merit = sorted(matches, key=lambda group: -matches[group][0])
    for shared, groups in groupby(by_merit, key=lambda group: matches[group][0]):
        owners: dict[Location, str] = {}
        for group in groups:
            free = {name: [file for file in files if file not in taken] for name, files in matches[group][1].items()}
            found[group] = _one_each(source, {name: files for name, files in free.items() if files}, shared)
            for name, file in found[group].items():
                if _loose_key(owners.setdefault(file, group.folder)) != _loose_key(group.folder):
                    first, second = (folder.rpartition("@")[2] + name for folder in (owners[file], group.folder))
                    raise BadInput(
                        f"{source} names {first} and {second}, and only {file} fits either. "
                        "Keep their folders when you copy the images, or correct the paths."
                    )
        taken = taken | owners.keys()
    return found
