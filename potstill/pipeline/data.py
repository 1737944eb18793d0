"""A run's images: read, checked and split."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from potstill.artifact import MANIFEST_FILE, SEEN_FILE, Artifact
from potstill.config import HeadSettings, Recipe
from potstill.data.catalog import Catalog, check_trainable, first_of_kind, unlabelled_photos
from potstill.data.fingerprints import FINGERPRINT, copies_any
from potstill.data.joining import joined_catalog, stage_catalog
from potstill.data.photos import Photos
from potstill.data.splits import TEST, TRAIN, VAL
from potstill.errors import BadInput, some, suggest
from potstill.evaluation.balance import UNEVEN_RATIO, is_uneven
from potstill.progress import say
from potstill.spec import name_key
from potstill.store import Store

# Where validation needs training groups, it takes one in this many.
_GROUPS_PER_VALIDATED = 5


@dataclass(frozen=True)
class Data:
    catalog: Catalog
    train: Catalog
    """The training images that have a label."""
    val: Catalog
    test: Catalog
    extra: Photos
    """Images for the student that have none."""
    stages: dict[str, list[Catalog]] = field(default_factory=dict)
    """By teacher, the data of its earlier stages."""
    seen_by_teachers: np.ndarray = field(default_factory=lambda: np.empty(0, FINGERPRINT))
    """The fingerprints of the images that shaped the potstill models among the teachers."""

    @property
    def not_for_test(self) -> Catalog:
        """The labelled training and validation images, which are all that a run may choose by."""
        return self.catalog.take(np.flatnonzero(self.catalog.splits != TEST)).labelled()

    @cached_property
    def uneven(self) -> tuple[str, ...]:
        """The heads whose classes are clearly uneven."""
        catalog = self.not_for_test
        return tuple(head.name for head in catalog.heads if is_uneven(head, catalog.targets[head.name]))

    @property
    def reported(self) -> tuple[str, Catalog]:
        return ("test", self.test) if len(self.test) else ("val", self.val)

    def seen(self) -> np.ndarray:
        """The fingerprints of all images that can shape the model."""
        parts = [self.catalog.split("train").labelled(), self.val, *(s for own in self.stages.values() for s in own)]
        direct = np.concatenate([*(part.photos.fingerprints for part in parts), self.extra.fingerprints])
        return np.concatenate([direct, self.seen_by_teachers[~np.isin(self.seen_by_teachers["id"], direct["id"])]])

    def note(self, text: str) -> None:
        """Tells the user now, and keeps it for the summary and the report."""
        self.catalog.notes.append(text)
        say(f"  {text}")

    def head_name(self, name: str, key: str) -> str:
        """The data's own spelling of a head that the recipe names under `key`."""
        names = {name_key(head.name): head.name for head in self.catalog.heads}
        if name_key(name) not in names:
            raise BadInput(f"{key} names {name!r}, which is no head. {suggest(name, names.values())}")
        return names[name_key(name)]

    def rules(self, recipe: Recipe) -> dict[str, HeadSettings]:
        return {self.head_name(name, "heads"): rule for name, rule in recipe.heads.items()}

    def summary(self) -> dict[str, Any]:
        counts = {"train": len(self.train), "val": len(self.val), "test": len(self.test), "unlabelled": len(self.extra)}
        heads = {head.name: {"kind": head.kind, "classes": list(head.classes)} for head in self.catalog.heads}
        return {"images": counts, "heads": heads, "digest": self.catalog.digest()}


def read_data(recipe: Recipe, store: Store) -> Data:
    catalog = joined_catalog(recipe.data, recipe.heads, store)
    seen_by_teachers = _seen_by_teachers(recipe)
    tainted = _groups_with_copies(catalog, seen_by_teachers)
    catalog = _validating_rare_classes(_held_out_unseen(catalog, tainted, recipe.data.source), tainted)
    check_trainable(catalog, recipe.data.source)
    all_train = catalog.split("train")
    train = all_train.labelled()
    extra = all_train.photos.take(np.flatnonzero(~np.isin(all_train.photos.ids, train.photos.ids)))
    if recipe.data.unlabelled:
        extra += unlabelled_photos(recipe.data.unlabelled, catalog, store)
    stages = {t.name: [stage_catalog(stage.data, catalog, store) for stage in t.stages] for t in recipe.teachers}
    val, test = catalog.split("val").labelled(), catalog.split("test").labelled()
    data = Data(catalog, train, val, test, extra, stages, seen_by_teachers)
    catalog.notes.extend(_uneven_note(data, name, recipe) for name in data.uneven)
    heads = "; ".join(f"{head.name} ({head.kind}-label, {len(head.classes)} classes)" for head in catalog.heads)
    counts = ", ".join(f"{count:,} {split}" for split, count in data.summary()["images"].items())
    say(f"Data: {counts}. Heads: {heads}.")
    for note in catalog.notes:
        say(f"  {note}")
    return data


def _seen_by_teachers(recipe: Recipe) -> np.ndarray:
    folders = [Path(teacher.backbone) for teacher in recipe.teachers if teacher.mode == "ready"]
    models = [
        Artifact.open(f) for f in folders if (f / MANIFEST_FILE).exists() or (f / "model" / MANIFEST_FILE).exists()
    ]
    return np.concatenate([np.empty(0, FINGERPRINT), *(np.load(model.file(SEEN_FILE)) for model in models)])


def _groups_with_copies(catalog: Catalog, seen: np.ndarray) -> np.ndarray:
    """Which images copy a seen one, or share a group with one that does."""
    if not len(seen):
        return np.zeros(len(catalog), bool)
    return np.isin(catalog.groups, catalog.groups[copies_any(catalog.photos.fingerprints, seen)])


def _held_out_unseen(catalog: Catalog, tainted: np.ndarray, source: Path) -> Catalog:
    """Held-out groups that a teacher has seen become training groups: they would flatter it and its student."""
    in_val, in_test = (int((tainted & (catalog.splits == split)).sum()) for split in (VAL, TEST))
    if not in_val + in_test:
        return catalog
    splits = np.where(tainted, TRAIN, catalog.splits)
    found = f"A ready teacher has seen {in_val:,} validation and {in_test:,} test images, or others of their groups."
    catalog.notes.append(f"{found} They are left out of those splits, and used for training.")
    if in_val and not (splits == VAL).any():
        # As when the teacher's own data is used again. Of the groups that it has not seen, a fifth of those for
        # training or half of those for testing take over, whichever gives more images.
        offers = {
            "training": _every_nth_group(catalog.groups, ~tainted & (splits == TRAIN), _GROUPS_PER_VALIDATED),
            "test": _every_nth_group(catalog.groups, ~tainted & (splits == TEST), 2),
        }
        origin, moved = max(offers.items(), key=lambda offer: int(offer[1].sum()))
        if not moved.any():
            raise BadInput(f"{source}: {found} No image is left to validate on. Add images that it has not seen.")
        splits[moved] = VAL
        catalog.notes.append(f"No validation image was left, so {moved.sum():,} unseen {origin} images take over.")
    return replace(catalog, splits=splits)


def _validating_rare_classes(catalog: Catalog, tainted: np.ndarray) -> Catalog:
    """In an uneven head, a class without a validation image gets some from training, or no choice could weigh it."""
    splits, moved = catalog.splits.copy(), []
    for head in catalog.heads:
        targets = catalog.targets[head.name]
        if not is_uneven(head, targets[splits != TEST]):
            continue
        for name, members in zip(head.classes, (targets == 1).T, strict=True):
            spare = members & (splits == TRAIN) & ~tainted
            if not members[splits == VAL].any() and len(np.unique(catalog.groups[spare])) >= _GROUPS_PER_VALIDATED:
                chosen = _every_nth_group(catalog.groups, spare, _GROUPS_PER_VALIDATED)
                splits[np.isin(catalog.groups, catalog.groups[chosen]) & (splits == TRAIN)] = VAL
                moved.append(name)
    if moved:
        count = (splits != catalog.splits).sum()
        catalog.notes.append(f"Validation had no image of {some(moved, 5)}, so {count:,} training images move to it.")
    return replace(catalog, splits=splits)


def _every_nth_group(groups: np.ndarray, among: np.ndarray, step: int) -> np.ndarray:
    """Which images are in every nth of the groups, counted in the catalog's order."""
    firsts = np.unique(first_of_kind(groups)[among])
    return among & np.isin(groups, groups[firsts[::step]])


def _uneven_note(data: Data, name: str, recipe: Recipe) -> str:
    (head,) = data.catalog.with_heads([name]).heads
    train, val, test = ((part.targets[name] == 1).sum(axis=0) for part in (data.train, data.val, data.test))
    counts = train + val
    rare = [at for at in np.argsort(counts, kind="stable") if UNEVEN_RATIO * counts[at] <= counts.max()]

    def described(at: int) -> str:
        return f"{head.classes[at]} ({train[at]:,} training, {val[at]:,} validation and {test[at]:,} test images)"

    balance = recipe.student.balance
    if balance is None:
        training = "With `balance: null` the student will favour the common class; `balance: auto` prevents that."
    else:
        training = f"Training weighs them equally too (`balance: {balance}`; `null` turns that off)."
    return (
        f"{name!r} has uneven classes. Rare: {some([described(at) for at in rare], 5)}. Commonest: "
        f"{described(int(counts.argmax()))}. Models are scored and chosen by balanced accuracy, in which all classes "
        f"count equally. {training}"
    )
