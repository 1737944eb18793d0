"""Class folders and split folders: what the folders above an image say about it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from potstill.data.readers.table import NOT_LABELLED
from potstill.data.split_names import UNLABELLED_SPLIT, says_unlabelled, split_called, split_within
from potstill.errors import BadInput, first_few
from potstill.locations import Location
from potstill.spec import name_key

Folder = tuple[str, ...]
"""The names that lead from the data set's folder to one that holds images."""

_PLAIN_NAMES = frozenset(("images", "image", "imgs", "img", "jpegimages", "photos", "data"))
_DEEPEST_SPLIT = 3


@dataclass(frozen=True)
class Place:
    """What a folder says about its images. Each part may be empty."""

    split: str = ""
    label: str = ""
    subfolder: str = ""


def read_places(source: Location, folders: Collection[Folder]) -> dict[Folder, Place]:
    """The place of each folder. Those that lie beside the split folders have none."""
    level = next((level for level in range(_DEEPEST_SPLIT) if _is_split_level(source, folders, level)), None)
    by_split: dict[str, dict[Folder, Folder]] = defaultdict(dict)
    for folder in folders:
        if level is None:
            by_split[""][folder] = folder
        elif len(folder) > level and (split := _split_of(folder[level])):
            by_split[split][folder] = folder[:level] + folder[level + 1 :]
    places: dict[Folder, Place] = {}
    classes: set[str] = set()
    for split in sorted(by_split, key=lambda split: (split != "train", split == UNLABELLED_SPLIT, split)):
        below = _unwrapped(by_split[split], classes)
        for folder, names in below.items():
            label, subfolder, *_ = *names, "", ""
            key = name_key(label)
            is_unsorted = bool(classes) and key not in classes and key in ("", *_PLAIN_NAMES)
            if split == UNLABELLED_SPLIT or is_unsorted or says_unlabelled(label):
                places[folder] = Place(split, NOT_LABELLED)
            else:
                places[folder] = Place(split, label.strip(), subfolder.strip())
        classes = classes or {name_key(place.label) for place in places.values()} - {"", NOT_LABELLED}
    return places


def class_names(places: Iterable[Place]) -> list[str]:
    """The class folders' names."""
    return sorted({place.label for place in places} - {"", NOT_LABELLED})


def shared_subfolders(places: Iterable[Place]) -> list[str]:
    """The subfolders, if the class folders hold much the same ones. Then those could be the classes."""
    pairs = {(place.label, place.subfolder) for place in places if place.label != NOT_LABELLED}
    counts = Counter(name_key(subfolder) for _, subfolder in pairs)
    shared = sorted(name for name, count in counts.items() if name and count > 1)
    return shared if len(shared) >= max(2, len(counts) / 2) else []


def _split_of(name: str) -> str | None:
    return UNLABELLED_SPLIT if says_unlabelled(name) else split_within(name)


def _is_split_level(source: Location, folders: Collection[Folder], level: int) -> bool:
    """Whether the folders at this depth are splits. A class can be called `train` or `test tube` too."""
    below: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        if len(folder) > level:
            below[folder[level]].update(map(name_key, folder[level + 1 :]))
    splits = {name: split for name in below if (split := split_within(name))}
    exact = [name for name in splits if split_called(name)]
    others = [name for name in below if not _split_of(name)]
    has_subfolders = any(below[name] for name in exact)
    if not others and len(set(splits.values())) > 1:
        return True
    if len({folder[:level] for folder in folders if len(folder) >= level}) > 1:
        return False
    if not others:
        return len(exact) == len(splits) and has_subfolders
    shares_classes = any(
        splits[one] != splits[other] and below[one] & below[other] for one in splits for other in splits
    )
    if shares_classes or len({splits[name] for name in exact}) > 1:
        return True
    if has_subfolders and not any(split_within(name) for name in below[exact[0]]):
        raise BadInput(
            f"{source} mixes the split folder {exact[0]} with {first_few(sorted(others))}. Name those train, val or "
            f"test, or move them into such a folder. If {exact[0]} is a class, take its images out of their subfolders."
        )
    return False


def _unwrapped(names: dict[Folder, Folder], classes: Collection[str]) -> dict[Folder, Folder]:
    """Without the folders that hold all of a split, such as `images`. `classes` are those of an earlier split."""
    while len(tops := {below[:1] for below in names.values()}) == 1 and tops != {()}:
        top = name_key(tops.pop()[0])
        if classes:
            is_class = top in classes
        else:
            holds_classes = len(names) > 1 and all(len(below) > 1 for below in names.values())
            is_class = not holds_classes and top not in _PLAIN_NAMES
        if is_class:
            break
        names = {folder: below[1:] for folder, below in names.items()}
    return names
