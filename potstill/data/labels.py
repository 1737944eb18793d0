"""Which columns become heads, and what their cells mean."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from potstill.config import HeadSettings, TableSettings
from potstill.data.tables import FOLDER_COLUMN, SPLIT_COLUMN, Table
from potstill.errors import BadInput, first_few, suggest
from potstill.spec import EXTRA_OUTPUTS, INPUT_NAME, Head, name_key

UNKNOWN = -1
"""In a target array: nobody said whether this class applies. Known cells are 0 or 1."""

NO_CLASS = "-"
NOT_LABELLED = "?"
MAX_CLASSES = 20_000
MAX_TARGETS = 4_000_000_000
"""Rows times classes. Each takes a byte of memory."""
LABELLED_BY_COLUMN = "labelled_by"
BY_MODEL = "model"
"""A cell of `LABELLED_BY_COLUMN` that starts with this word marks its row as model-labelled."""

FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), 1),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", NO_CLASS), 0),
    NOT_LABELLED: UNKNOWN,
}
RESERVED_NAMES = ("path", "error", INPUT_NAME, *EXTRA_OUTPUTS)
_MODEL_LABEL_COLUMNS = (LABELLED_BY_COLUMN, "confidence", "review")


@dataclass(frozen=True)
class _Choice:
    """The column that holds a head's class names, or its 0/1 columns."""

    name: str
    columns: list[str]
    flags: bool = False


def read_labels(
    table: Table,
    settings: TableSettings,
    model_heads: Sequence[Head] = (),
    rules: Mapping[str, HeadSettings] | None = None,
    doubted_rules: Collection[str] = (),
) -> tuple[tuple[Head, ...], dict[str, np.ndarray]]:
    """Heads and their (rows, classes) targets. A model's heads fix kinds and class order; other classes come last.

    For the model's dependent heads in `doubted_rules`, a cell that names one of their classes counts in any row.
    """
    choices = {name_key(choice.name): choice for choice in _choose_columns(table, settings, model_heads)}
    model_head_by_name = {head.name: head for head in model_heads}
    rule_by_key = {name_key(name): rule for name, rule in (rules or {}).items()}
    for head in model_heads:
        rule_by_key[name_key(head.name)] = HeadSettings(parent=head.parent, when=list(head.when))
    finished: dict[str, tuple[Head, np.ndarray]] = {}
    ruled_out: dict[str, np.ndarray] = {}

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
                f"{table.source}: {choice.name!r} depends on {rule.parent!r}, which is no head of this table. "
                f"{suggest(str(rule.parent), (other.name for other in choices.values()))}"
            )
        ignored = ruled_out[key]
        if choice.name in doubted_rules:
            ignored = ignored & ~_has_label(table, choice, model_head_by_name[choice.name])
        reader = _read_flags if choice.flags else _read_names
        eligible = _unlabel(table, choice, ignored)
        head, targets = reader(eligible, choice, settings.empty, model_head_by_name.get(choice.name))
        finished[key] = head.model_copy(update=dependency), targets
        return finished[key]

    in_order = [read_head(key) for key in choices]
    return tuple(head for head, _ in in_order), {head.name: targets for head, targets in in_order}


def label_text(head: Head, targets: np.ndarray) -> str:
    """One image's targets as a table's cell would give them."""
    names = [head.classes[at] for at in np.flatnonzero(targets == 1)]
    return "|".join(names) or (NOT_LABELLED if (targets == UNKNOWN).all() else NO_CLASS)


def _choose_columns(table: Table, settings: TableSettings, model_heads: Sequence[Head]) -> list[_Choice]:
    """The columns of each head: those that the user named, or that match the model, or else the only possible ones."""
    taken = {table.find(SPLIT_COLUMN), *(table.require(name) for name in (settings.group, settings.rooms) if name)}
    if table.find(LABELLED_BY_COLUMN):
        taken |= {column for column in table.columns if name_key(column).endswith(_MODEL_LABEL_COLUMNS)}
    candidates = [column for column in table.columns if column not in taken and any(table.columns[column])]
    choices = [_parse_choice(table, label) for label in settings.labels]
    if model_heads:
        choices = _match_model(table, choices, candidates, model_heads)
    choices = choices or [_only_choice(table, candidates, settings)]
    names = [choice.name for choice in choices]
    for name in names:
        if name_key(name) in RESERVED_NAMES or list(map(name_key, names)).count(name_key(name)) > 1:
            raise BadInput(f"A head cannot be named {name!r}: the name is taken. Rename it with --label NEW={name}.")
    return choices


def _parent_columns(name: str, parent: Head, when: Sequence[str]) -> list[int]:
    for label in when:
        if name_key(label) not in parent.positions():
            raise BadInput(
                f"heads.{name}.when names {label!r}, which {parent.name!r} lacks. {suggest(label, parent.classes)}"
            )
    return parent.columns(when)


def _has_label(table: Table, choice: _Choice, head: Head) -> np.ndarray:
    """Per row, whether the head's cells give it a class, and hold nothing that could not be read."""
    if choice.flags:
        flags = np.array([[FLAGS.get(cell.lower(), np.nan) for cell in table.columns[name]] for name in choice.columns])
        return (flags == 1).any(axis=0) & ~np.isnan(flags).any(axis=0)
    classes = head.positions().keys()
    names = [cell.split("|") if head.multi else [cell] for cell in table.columns[choice.columns[0]]]
    keys = [{name_key(name) for name in row if name.strip()} for row in names]
    return np.array([bool(row) and row <= classes for row in keys])


def _unlabel(table: Table, choice: _Choice, rows: np.ndarray) -> Table:
    """Whatever stands in a cell to which the head does not apply, such as `n/a`, must not become a class."""
    changed = {
        column: [NOT_LABELLED if out else cell for cell, out in zip(table.columns[column], rows.tolist(), strict=True)]
        for column in choice.columns
    }
    return replace(table, columns=table.columns | changed)


def _parse_choice(table: Table, label: str) -> _Choice:
    if table.find(label) or "=" not in label:
        return _Choice(label, [table.require(label)])
    name, _, listed = label.partition("=")
    columns = [table.require(column) for column in listed.split(",")]
    return _Choice(name.strip(), columns, flags=len(columns) > 1 or _holds_flags(table, columns[0]))


def _holds_flags(table: Table, column: str) -> bool:
    return all(not cell or cell.lower() in FLAGS for cell in set(table.columns[column]))


def _only_choice(table: Table, candidates: list[str], settings: TableSettings) -> _Choice:
    if not candidates:
        raise BadInput(f"{table.source} has no label column. Add one beside the path column.")
    if len(candidates) == 1:
        return _Choice(candidates[0], candidates)
    flags = [column for column in candidates if _holds_flags(table, column)]
    if flags == candidates:
        return _Choice(FOLDER_COLUMN, flags, flags=True)
    options = [column for column in candidates if len(flags) < 2 or column not in flags]
    options.sort(key=lambda column: len(set(table.columns[column])))
    if len(flags) > 1:
        options.insert(0, f"tags={','.join(flags)}")
    group = ["--group", settings.group] if settings.group else []
    start = ["potstill", "run", str(table.source), *group]
    commands = [f"  {shlex.join([*start, '--label', option])}" for option in options[:8]]
    raise BadInput(
        f"{table.source} has several columns that could be labels: {first_few(candidates, 12)}. Name each head with "
        "--label, and a column that ties photos together with --group. For example:\n" + "\n".join(commands)
    )


def _match_model(table: Table, asked: list[_Choice], candidates: list[str], heads: Sequence[Head]) -> list[_Choice]:
    by_name = {name_key(head.name): head for head in heads}

    def columns_of(head: Head) -> _Choice | None:
        if column := table.find(head.name):
            return _Choice(head.name, [column])
        flags = [
            column
            for column in candidates
            if head.multi and name_key(column) in head.positions() and _holds_flags(table, column)
        ]
        return _Choice(head.name, flags, flags=True) if flags else None

    def renamed(choice: _Choice) -> _Choice:
        head = by_name.get(name_key(choice.name))
        if head is None:
            cells = choice.columns if choice.flags else set(table.columns[choice.columns[0]])
            names = {name_key(name) for cell in cells for name in cell.split("|")}
            fitting = [head for head in heads if len(heads) == 1 or names & head.positions().keys()]
            if len(fitting) != 1:
                raise BadInput(
                    f"The model has no head {choice.name!r}. {suggest(choice.name, (head.name for head in heads))} "
                    "Tie a column to a head with --label HEAD=COLUMN."
                )
            head = fitting[0]
        return _Choice(head.name, choice.columns, choice.flags and (head.multi or len(choice.columns) > 1))

    if asked:
        return [renamed(choice) for choice in asked]
    if matches := [choice for head in heads if (choice := columns_of(head))]:
        return matches
    if len(candidates) != 1:
        raise BadInput(
            f"{table.source} has no column for the model's heads ({first_few([head.name for head in heads])}). "
            f"Name one of {first_few(candidates, 12)} with --label HEAD=COLUMN."
        )
    return [renamed(_Choice(candidates[0], candidates))]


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


def _read_flags(table: Table, choice: _Choice, empty: str | None, model_head: Head | None) -> tuple[Head, np.ndarray]:
    if model_head and not model_head.multi:
        raise BadInput(f"The model's head {choice.name!r} is single-label. Give it one column of class names.")
    head = _make_head(table, choice.name, True, dict.fromkeys(choice.columns), model_head)
    targets = np.full((len(table.paths), len(head.classes)), UNKNOWN, np.int8)
    positions = head.positions()
    for column in choice.columns:
        values = FLAGS | {"": _empty_value(table, column, empty)}
        for row, cell in enumerate(table.columns[column]):
            if cell.lower() not in values:
                raise BadInput(f"{table.where(row)}: {column!r} is {cell!r}. Write 0, 1, or ? for not labelled.")
            targets[row, positions[name_key(column)]] = values[cell.lower()]
    return head, targets


def _read_names(table: Table, choice: _Choice, empty: str | None, model_head: Head | None) -> tuple[Head, np.ndarray]:
    column = choice.columns[0]
    cells = table.columns[column]
    parts = [[name.strip() for name in cell.split("|") if name.strip()] for cell in cells]
    multi = model_head.multi if model_head else any("|" in cell for cell in cells)
    # In a single-label head `-` is a class of its own, since softmax has no other way to answer "none of these".
    marks = (NOT_LABELLED, NO_CLASS) if multi else (NOT_LABELLED,)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, count in Counter(name for names in parts for name in names if name not in marks).items():
        spellings[name_key(name)][name] = count
    # Each class takes its commonest spelling, and of equally common ones the shortest.
    labels = [min((-count, len(name), name) for name, count in spellings[key].items())[2] for key in sorted(spellings)]
    head = _make_head(table, choice.name, multi, labels, model_head)
    positions = head.positions()
    targets = np.zeros((len(cells), len(head.classes)), np.int8)
    when_empty = _empty_value(table, column, empty) if multi else UNKNOWN
    for row, names in enumerate(parts):
        if len(names) > 1 and not multi:
            raise BadInput(f"{table.where(row)}: {cells[row]!r} is several labels, but {head.name!r} takes one.")
        if len(names) > 1 and NO_CLASS in names:
            raise BadInput(f"{table.where(row)}: {cells[row]!r} names a class and says that none applies. Keep one.")
        if not names or NOT_LABELLED in names:
            targets[row] = UNKNOWN if names else when_empty
        targets[row, [positions[name_key(name)] for name in names if name not in marks]] = 1
    return head, targets
