"""A table's heads, and what their cells mean."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from potstill.config import HeadSettings, TableSettings
from potstill.data.columns import LABELLED_BY_COLUMN, Choice, choose_columns, is_one_hot
from potstill.data.head_kinds import column_spelling, has_row_per_tag
from potstill.data.readers.table import MISSING_MARKS, NO_CLASS, NO_LABEL, NOT_LABELLED, UNKNOWN, Table, flag_of
from potstill.data.readings import AmbiguousData
from potstill.data.repeats import first_rows, settle, without_repeats
from potstill.data.tables import read_table
from potstill.data.tags import read_spelling
from potstill.errors import BadInput, first_few, suggest
from potstill.spec import Head, name_key

__all__ = [
    "BY_MODEL",
    "LABELLED_BY_COLUMN",
    "NOT_LABELLED",
    "UNKNOWN",
    "label_text",
    "read_labelled",
    "read_labels",
    "read_source",
]

MAX_CLASSES = 20_000
MAX_TARGETS = 4_000_000_000
"""Rows times classes. Each takes a byte of memory."""
BY_MODEL = "model"
"""A cell of `LABELLED_BY_COLUMN` that starts with this word marks its row as model-labelled."""


@contextmanager
def _offering_commands(settings: TableSettings) -> Iterator[None]:
    try:
        yield
    except AmbiguousData as error:
        error.offer_for(run_command(settings))
        raise


def read_source(settings: TableSettings) -> Table:
    """The table that these settings name. If it can be read in several ways, the error gives a command for each."""
    with _offering_commands(settings):
        return read_table(settings.source, settings.root)


def read_labelled(
    settings: TableSettings,
    model_heads: Sequence[Head] = (),
    rules: Mapping[str, HeadSettings] | None = None,
    doubted_rules: Collection[str] = (),
    table: Table | None = None,
) -> tuple[Table, tuple[Head, ...], dict[str, np.ndarray]]:
    """A data set's table with one row for each photo, and its heads and targets as `read_labels` gives them.

    `table` is what `read_source` gave, if the caller has it already.
    """
    table = table or read_source(settings)
    with _offering_commands(settings):
        heads, targets, tag_columns = read_labels(table, settings, model_heads, rules, doubted_rules)
    ties = [table.require(name) for name in (settings.group, settings.rooms) if name]
    blanked = {name: ["" if cell in MISSING_MARKS else cell for cell in table.columns[name]] for name in ties}
    table, targets = without_repeats(replace(table, columns=table.columns | blanked), targets, ties, tag_columns)
    return table, heads, targets


def read_labels(
    table: Table,
    settings: TableSettings,
    model_heads: Sequence[Head] = (),
    rules: Mapping[str, HeadSettings] | None = None,
    doubted_rules: Collection[str] = (),
) -> tuple[tuple[Head, ...], dict[str, np.ndarray], list[str]]:
    """Heads, their (rows, classes) targets, and the columns in which each of a photo's rows adds a tag.

    A model's heads fix kinds and class order; other classes come last.
    Rows that name one file get the same targets. What the user should know is added to the table's notes.
    For the model's dependent heads in `doubted_rules`, a cell that names one of their classes counts in any row.
    """
    choices = {name_key(choice.name): choice for choice in choose_columns(table, settings, model_heads)}
    model_head_by_name = {head.name: head for head in model_heads}
    rule_by_key = {name_key(name): rule for name, rule in (rules or {}).items()}
    for head in model_heads:
        rule_by_key[name_key(head.name)] = HeadSettings(parent=head.parent, when=list(head.when))
    finished: dict[str, tuple[Head, np.ndarray]] = {}
    ruled_out: dict[str, np.ndarray] = {}
    tag_columns: list[str] = []
    photos = first_rows(table)

    def read_head(key: str, descendants: tuple[str, ...] = ()) -> tuple[Head, np.ndarray]:
        """Read a head after its parent, whose labels say which rows the head applies to."""
        choice = choices[key]
        if key in descendants:
            raise BadInput(f"The head {choice.name!r} depends on itself. Correct `parent` under `heads`.")
        if key in finished:
            return finished[key]
        rule = rule_by_key.get(key, HeadSettings())
        parent_key = name_key(rule.parent or "")
        ruled_out[key] = np.zeros(len(table.paths), bool)
        dependency = {}
        if parent_key in choices:
            parent, parent_targets = read_head(parent_key, (*descendants, key))
            columns = _parent_columns(choice.name, parent, rule.when)
            ruled_out[key] = (parent_targets[:, columns] == 0).all(axis=1) | ruled_out[parent_key]
            dependency = {"parent": parent.name, "when": tuple(parent.classes[column] for column in columns)}
        elif parent_key and not model_heads:
            raise BadInput(
                f"{table.source}: {choice.name!r} depends on {rule.parent!r}, which is not a head of this table. "
                f"{suggest(str(rule.parent), (other.name for other in choices.values()))}"
            )
        ignored = ruled_out[key]
        if choice.name in doubted_rules:
            ignored = ignored & ~_has_label(table, choice, model_head_by_name[choice.name])
        reader = _read_flags if choice.flags else _read_names
        eligible = _unlabel(table, choice, ignored)
        head, targets = reader(eligible, choice, settings, model_head_by_name.get(choice.name), photos)
        if (photos != np.arange(len(photos))).any():
            add_up = _rows_add_tags(table, choice, head, targets)
            tag_columns.extend(choice.columns if add_up else ())
            _settle_repeats(table, choice, head, targets, photos, add_up)
        finished[key] = head.model_copy(update=dependency), targets
        return finished[key]

    in_order = [read_head(key) for key in choices]
    return tuple(head for head, _ in in_order), {head.name: targets for head, targets in in_order}, tag_columns


def label_text(head: Head, targets: np.ndarray) -> str:
    """One image's targets as a table's cell would give them."""
    names = [head.classes[at] for at in np.flatnonzero(targets == 1)]
    return "|".join(names) or (NOT_LABELLED if (targets == UNKNOWN).all() else NO_CLASS)


def run_command(settings: TableSettings) -> list[str]:
    """The words of the command that trains on data with these settings."""
    words = ["potstill", "run", str(settings.source)]
    for key in ("root", "group", "empty", "rooms", "pairs"):
        if value := getattr(settings, key):
            words += [f"--{key}", str(value)]
    if settings.skip_missing:
        words.append("--skip-missing")
    return words + [word for label in settings.labels for word in ("--label", label)]


def _parent_columns(name: str, parent: Head, when: Sequence[str]) -> list[int]:
    for label in when:
        if name_key(label) not in parent.positions():
            raise BadInput(
                f"heads.{name}.when names {label!r}, which {parent.name!r} lacks. {suggest(label, parent.classes)}"
            )
    return parent.columns(when)


def _has_label(table: Table, choice: Choice, head: Head) -> np.ndarray:
    """Per row, whether the head's cells give it a class, and hold nothing that could not be read."""
    if choice.flags:
        flags = np.array([list(map(flag_of, table.columns[name])) for name in choice.columns], float)
        return (flags == 1).any(axis=0) & ~np.isnan(flags).any(axis=0)
    classes = head.positions().keys()
    cells = table.columns[choice.columns[0]]
    names = read_spelling(set(cells) - NO_LABEL, choice.kind or head.kind, classes).names
    fitting = {cell for cell, found in names.items() if found and set(map(name_key, found)) <= classes}
    return np.array([cell in fitting and (head.multi or len(names[cell]) == 1) for cell in cells])


def _unlabel(table: Table, choice: Choice, rows: np.ndarray) -> Table:
    """Whatever stands in a cell to which the head does not apply, such as `n/a`, must not become a class."""
    changed = {
        column: [NOT_LABELLED if out else cell for cell, out in zip(table.columns[column], rows.tolist(), strict=True)]
        for column in choice.columns
    }
    return replace(table, columns=table.columns | changed)


def _empty_value(table: Table, column: str, empty: str | None) -> int:
    cells = table.columns[column]
    if empty is None and "" in cells:
        raise BadInput(
            f"{table.where(cells.index(''))}: {column!r} is empty here ({cells.count('')} rows in all), which in a "
            "multi-label head can mean two things. Add --empty none if no class applies to those images, "
            "or --empty unknown if they were not labelled."
        )
    return 0 if empty == "none" else UNKNOWN


def _make_head(table: Table, name: str, multi: bool, labels: Iterable[str], model_head: Head | None) -> Head:
    labels = list(labels)
    if len(labels) > MAX_CLASSES:
        raise BadInput(
            f"{table.source}: {name!r} has {len(labels):,} classes, over the limit of {MAX_CLASSES:,}. "
            "Name another column with --label."
        )
    if len(labels) * len(table.paths) > MAX_TARGETS:
        raise BadInput(
            f"{table.source}: {name!r} has {len(labels):,} classes in {len(table.paths):,} rows, and their product is "
            f"over the limit of {MAX_TARGETS:,}. Use fewer rows, or name another column with --label."
        )
    if model_head is None:
        return Head(name=name, kind="multi" if multi else "single", classes=tuple(labels))
    model_classes = model_head.positions()
    others = [label for label in labels if name_key(label) not in model_classes]
    if labels and others == labels:
        raise BadInput(
            f"{table.source}: no label for {name!r} ({first_few(labels)}) is a class of the model "
            f"({first_few(model_head.classes)}). Use the model's class names."
        )
    return model_head.model_copy(update={"classes": (*model_head.classes, *others)})


def _read_flags(
    table: Table, choice: Choice, settings: TableSettings, model_head: Head | None, _: np.ndarray
) -> tuple[Head, np.ndarray]:
    one_hot = is_one_hot(table, choice.columns)
    multi = model_head.multi if model_head else choice.kind != "single" and (bool(choice.kind) or not one_hot)
    if not multi and not one_hot:
        raise BadInput(
            f"{table.source}: {choice.name!r} is single-label, but not every row has one 1 and otherwise 0 in "
            f"{first_few(choice.columns)}. Give it one column of class names."
        )
    if one_hot and not model_head and choice.kind != "single":
        other = "single" if multi else "multi"
        table.notes.append(
            f"Each row has one 1 in the columns of {choice.name!r}, which is read as "
            f"{'multi' if multi else 'single'}-label. For {other}-label, give --label {choice.option}:{other}."
        )
    head = _make_head(table, choice.name, multi, dict.fromkeys(choice.columns), model_head)
    targets = np.full((len(table.paths), len(head.classes)), UNKNOWN, np.int8)
    positions = head.positions()
    for column in choice.columns:
        cells = table.columns[column]
        values = {cell: flag_of(cell) for cell in dict.fromkeys(cells)}
        values[""] = _empty_value(table, column, settings.empty) if multi else UNKNOWN
        if odd := next((cell for cell, value in values.items() if value is None), None):
            raise BadInput(
                f"{table.where(cells.index(odd))}: {column!r} is {odd!r}. Write 0, 1, or ? for not labelled."
            )
        targets[:, positions[name_key(column)]] = np.array([values[cell] for cell in cells])
    if not multi:
        targets = np.where((targets == 1).any(axis=1, keepdims=True), np.maximum(targets, 0), np.int8(UNKNOWN))
    return head, targets


def _read_names(
    table: Table, choice: Choice, settings: TableSettings, model_head: Head | None, photos: np.ndarray
) -> tuple[Head, np.ndarray]:
    column = choice.columns[0]
    cells = table.columns[column]
    counts = Counter(cells)
    if missing := sorted(counts.keys() & MISSING_MARKS):
        table.notes.append(
            f"{sum(counts[mark] for mark in missing):,} cells of {column!r} mark a missing value "
            f"({first_few(missing)}), and count as not labelled."
        )
    spelling = column_spelling(table, choice, counts.keys() - NO_LABEL - {NO_CLASS}, settings, model_head)
    if model_head or choice.kind:
        multi = model_head.multi if model_head else choice.kind != "single"
    else:
        multi = spelling.multi or has_row_per_tag(table, choice, settings, photos)
    names_in = {"": [], NO_CLASS: [NO_CLASS], **spelling.names}
    names_in = {
        cell: [NOT_LABELLED if name in MISSING_MARKS else name for name in names_in.get(cell, [NOT_LABELLED])]
        for cell in counts
    }
    # In a single-label head `-` is a class of its own, since softmax has no other way to answer "none of these".
    marks = (NOT_LABELLED, NO_CLASS) if multi else (NOT_LABELLED,)
    head = _make_head(table, choice.name, multi, _class_names(names_in, counts, marks), model_head)
    positions = head.positions()
    when_empty = _empty_value(table, column, settings.empty) if multi else UNKNOWN
    meanings = np.zeros((len(counts), len(head.classes)), np.int8)
    for at, (cell, names) in enumerate(names_in.items()):
        if len(names) > 1 and (not multi or NO_CLASS in names):
            fault = "names a class and says that none applies" if multi else f"is several labels for {head.name!r}"
            raise BadInput(f"{table.where(cells.index(cell))}: {cell[:80]!r} {fault}. Keep one.")
        if not names or NOT_LABELLED in names:
            meanings[at] = UNKNOWN if names else when_empty
        meanings[at, [positions[name_key(name)] for name in names if name not in marks]] = 1
    numbers = {cell: at for at, cell in enumerate(names_in)}
    return head, meanings[[numbers[cell] for cell in cells]]


def _class_names(names_in: Mapping[str, list[str]], counts: Counter[str], marks: Collection[str]) -> list[str]:
    """Each class takes its commonest spelling, and of equally common ones the shortest."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, names in names_in.items():
        for name in names:
            if name not in marks:
                spellings[name_key(name)][name] += counts[cell]
    return [min((-count, len(name), name) for name, count in spellings[key].items())[2] for key in sorted(spellings)]


def _rows_add_tags(table: Table, choice: Choice, head: Head, targets: np.ndarray) -> bool:
    return head.multi and choice.columns[0] not in table.literal and bool(((targets == 1).sum(axis=1) <= 1).all())


def _settle_repeats(
    table: Table, choice: Choice, head: Head, targets: np.ndarray, photos: np.ndarray, add_up: bool
) -> None:
    conflicts = settle(targets, photos, head.multi, add_up).tolist()
    if conflicts:
        names = [table.paths[row].name for row in conflicts]
        places = first_few([f"{names[0]} ({table.where(conflicts[0])})", *names[1:]], 10)
        is_literal = choice.columns[0] in table.literal
        hint = "" if head.multi or is_literal else f" If each row adds a tag, give --label {choice.option}:multi."
        table.notes.append(
            f"{len(conflicts):,} photos have conflicting labels for {head.name!r}: {places}. The majority decides, "
            f"and a tie counts as not labelled.{hint}"
        )
