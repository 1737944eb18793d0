"""Reading a run's images, and settling which of them validate and test."""

from dataclasses import replace

import numpy as np

from potstill.artifact import SEEN_FILE, VALIDATED_FILE, Artifact, is_model_folder
from potstill.config import BackboneSettings, Recipe
from potstill.data.catalog import Catalog, check_trainable, first_of_kind, unlabelled_photos
from potstill.data.fingerprints import FINGERPRINT, copies_any
from potstill.data.joining import joined_catalog, stage_catalog
from potstill.data.splits import TEST, TRAIN, VAL
from potstill.errors import BadInput, first_few
from potstill.evaluation.balance import UNEVEN_RATIO, is_uneven
from potstill.locations import Location
from potstill.pipeline.class_counts import class_counts
from potstill.pipeline.teacher_labels import is_labelled_by_teacher, teacher_labelled_catalog
from potstill.progress import say
from potstill.store import Store
from potstill.training.run_data import RunData

# Where validation needs training groups, it takes one in this many.
_GROUPS_PER_VALIDATED = 5


def read_data(recipe: Recipe, store: Store) -> RunData:
    """Read the recipe's data, settle its splits, and say what was found."""
    by_teacher = is_labelled_by_teacher(recipe)
    catalog = (
        teacher_labelled_catalog(recipe, store) if by_teacher else joined_catalog(recipe.data, recipe.heads, store)
    )
    seen_by_teachers, learned = _seen_by_finished_models(recipe)
    tainted = _groups_with_copies(catalog, seen_by_teachers)
    tainted &= (catalog.splits != VAL) | _groups_with_copies(catalog, learned)
    catalog = _held_out_unseen(catalog, tainted, recipe)
    if not by_teacher:
        catalog = _validating_rare_classes(catalog, tainted)
    check_trainable(catalog, recipe.data.source)
    _check_held_out_classes(catalog, recipe.data.source)
    all_train = catalog.split("train")
    train = all_train.labelled()
    unlabelled = all_train.photos.take(np.flatnonzero(~np.isin(all_train.photos.ids, train.photos.ids)))
    if recipe.data.unlabelled and not by_teacher:
        unlabelled += unlabelled_photos(recipe.data.unlabelled, catalog, store)
    stages = {t.name: [stage_catalog(stage.data, catalog, store) for stage in t.stages] for t in recipe.teachers}
    val, test = catalog.split("val").labelled(), catalog.split("test").labelled()
    if idle := int((catalog.splits != TRAIN).sum()) - len(val) - len(test):
        catalog.notes.append(f"{idle:,} validation and test images have no label, and are left out.")
    data = RunData(catalog, train, val, test, unlabelled, stages, seen_by_teachers, labelled_by_teacher=by_teacher)
    data = replace(data, selective=_selective_heads(data, recipe))
    catalog.notes.extend(_uneven_note(data, name, recipe) for name in data.uneven)
    heads = "; ".join(f"{head.name} ({head.kind}-label, {len(head.classes)} classes)" for head in catalog.heads)
    counts = ", ".join(f"{count:,} {split}" for split, count in data.summary()["images"].items())
    say(f"Data: {counts}. Heads: {heads}.")
    for line in class_counts(data):
        say(f"  {line}")
    for note in catalog.notes:
        say(f"  {note}")
    return data


def _check_held_out_classes(catalog: Catalog, source: Location) -> None:
    """Raise `BadInput` if a held-out split shares no class with training, as when it spells them in another way."""
    for head in catalog.heads:
        trained, *held_out = (
            (catalog.targets[head.name][catalog.splits == split] == 1).any(axis=0) for split in (TRAIN, VAL, TEST)
        )
        for name, present in zip(("validation", "test"), held_out, strict=True):
            if present.any() and not (present & trained).any():
                found, known = ([head.classes[at] for at in np.flatnonzero(part)] for part in (present, trained))
                raise BadInput(
                    f"{source}: no class of the {name} images ({first_few(found)}) is a class of the training images "
                    f"({first_few(known)}). Give them the same classes, or move them to --unlabelled."
                )


def _selective_heads(data: RunData, recipe: Recipe) -> tuple[str, ...]:
    rules = data.rules(recipe)
    return tuple(
        head.name
        for head in data.catalog.heads
        if (rule := rules.get(head.name))
        and (rule.precision or rule.withhold_unfamiliar or (rule.threshold and not head.multi))
    )


def _seen_by_finished_models(recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """What the model folders among the backbones have seen, and the part of it that cannot validate again."""
    ready = {teacher.backbone for teacher in recipe.teachers if teacher.mode == "ready"}
    parts: list[BackboneSettings] = [*recipe.teachers, recipe.student, *recipe.student.candidates]
    names = [part.backbone for part in parts]
    seen, learned = [np.empty(0, FINGERPRINT)], [np.empty(0, FINGERPRINT)]
    for name in dict.fromkeys(name for name in names if is_model_folder(name)):
        model = Artifact.open(name)
        seen.append(np.load(model.file(SEEN_FILE)))
        # A ready teacher's heads were calibrated on its validation images, which would favour it in the ensemble.
        validated = np.load(model.file(VALIDATED_FILE)) if model.has(VALIDATED_FILE) and name not in ready else []
        learned.append(seen[-1][~np.isin(seen[-1]["id"], np.array(validated, "S"))])
    return np.concatenate(seen), np.concatenate(learned)


def _groups_with_copies(catalog: Catalog, seen: np.ndarray) -> np.ndarray:
    """Which images copy a seen one, or share a group with one that does."""
    if not len(seen):
        return np.zeros(len(catalog), bool)
    return np.isin(catalog.groups, catalog.groups[copies_any(catalog.photos.fingerprints, seen)])


def _held_out_unseen(catalog: Catalog, tainted: np.ndarray, recipe: Recipe) -> Catalog:
    """Held-out groups that a teacher has seen become training groups: they would flatter it and its student."""
    in_val, in_test = (int((tainted & (catalog.splits == split)).sum()) for split in (VAL, TEST))
    if not in_val + in_test:
        return catalog
    splits = np.where(tainted, TRAIN, catalog.splits)
    model = "A ready teacher" if any(teacher.mode == "ready" for teacher in recipe.teachers) else "The earlier model"
    found = f"{model} has seen {in_val:,} validation and {in_test:,} test images, or others of their groups."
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
            raise BadInput(
                f"{recipe.data.source}: {found} No image is left to validate on. Add images that it has not seen."
            )
        splits[moved] = VAL
        catalog.notes.append(
            f"No validation image was left, so {moved.sum():,} unseen {origin} images become the validation split."
        )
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
        catalog.notes.append(
            f"Validation had no image of {first_few(moved, 5)}, so {count:,} training images move to the validation "
            "split."
        )
    return replace(catalog, splits=splits)


def _every_nth_group(groups: np.ndarray, among: np.ndarray, step: int) -> np.ndarray:
    """Which images are in every nth of the groups, counted in the catalog's order."""
    firsts = np.unique(first_of_kind(groups)[among])
    return among & np.isin(groups, groups[firsts[::step]])


def _uneven_note(data: RunData, name: str, recipe: Recipe) -> str:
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
        f"{name!r} has uneven classes. Rare: {first_few([described(at) for at in rare], 5)}. Commonest: "
        f"{described(int(counts.argmax()))}. Models are scored and chosen by balanced accuracy, in which all classes "
        f"count equally. {training}"
    )
