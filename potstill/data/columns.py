"""Which columns of a table become heads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

from potstill.config import TableSettings
from potstill.data.readers.table import LABEL_COLUMN, NOT_LABELLED, SPLIT_COLUMN, UNKNOWN, Table, flag_of
from potstill.data.readings import AmbiguousData, Reading
from potstill.data.tags import Kind, are_measurements
from potstill.errors import BadInput, first_few, suggest
from potstill.locations import is_url
from potstill.locations.secrets import without_secrets
from potstill.spec import EXTRA_OUTPUTS, INPUT_NAME, Head, name_key

LABELLED_BY_COLUMN = "labelled_by"
NO_REGRESSION = "potstill trains classifiers, and does not do regression."

RESERVED_NAMES = ("path", "error", INPUT_NAME, *EXTRA_OUTPUTS)
_MODEL_LABEL_COLUMNS = (LABELLED_BY_COLUMN, "confidence", "review")
# Tags that are only partly labelled can look one-hot as well.
_WHOLE_ROWS_PER_GAP = 4


@dataclass(frozen=True)
class Choice:
    """The column that holds a head's class names, or its 0/1 columns."""

    name: str
    columns: list[str]
    option: str
    """What `--label` takes for this head, without a kind."""
    flags: bool = False
    kind: Kind | None = None

    def reading(self, meaning: str, kind: Kind, settings: TableSettings) -> Reading:
        """The user's heads, with this one of the given kind."""
        labels = [f"{label}:{kind}" if label == self.option else label for label in settings.labels or [self.option]]
        return Reading(meaning, labels)


def choose_columns(table: Table, settings: TableSettings, model_heads: Sequence[Head]) -> list[Choice]:
    """The columns of each head: those that the user named, or that match the model, or else the only possible ones."""
    taken = {table.find(SPLIT_COLUMN), *(table.require(name) for name in (settings.group, settings.rooms) if name)}
    if table.find(LABELLED_BY_COLUMN):
        taken |= {column for column in table.columns if name_key(column).endswith(_MODEL_LABEL_COLUMNS)}
    taken |= table.asides
    candidates = [column for column in table.columns if column not in taken and any(table.columns[column])]
    choices = [_parse_choice(table, label, candidates) for label in settings.labels]
    if model_heads:
        choices = _match_model(table, choices, candidates, model_heads)
    choices = choices or [_only_choice(table, candidates)]
    names = [choice.name for choice in choices]
    for name in names:
        if name_key(name) in RESERVED_NAMES or list(map(name_key, names)).count(name_key(name)) > 1:
            raise BadInput(f"A head cannot be named {name!r}: the name is taken. Rename it with --label NEW={name}.")
    return choices


def is_one_hot(table: Table, columns: Sequence[str]) -> bool:
    """Whether each row has one 1 in these columns. A few may have a gap in its place."""
    whole = with_gaps = 0
    for row, count in Counter(zip(*(table.columns[column] for column in columns), strict=True)).items():
        flags = Counter(map(flag_of, row))
        if flags[None] or flags[1] > 1 or flags[0] == len(columns):
            return False
        if not flags[UNKNOWN]:
            whole += count
        elif flags[UNKNOWN] < len(columns):
            with_gaps += count
    return len(columns) > 1 and whole > _WHOLE_ROWS_PER_GAP * with_gaps


def _parse_choice(table: Table, label: str, candidates: list[str]) -> Choice:
    """Read `COLUMN`, `NAME=COLUMN` or `NAME=A,B,C`, each of which may end in `:KIND`."""
    option, _, ending = label.rpartition(":")
    kind = cast(Kind, ending) if option and ending in get_args(Kind) and not table.find(label) else None
    option = option if kind else label
    if option == LABEL_COLUMN and not table.find(option) and _are_flags(table, candidates):
        return Choice(option, candidates, option, flags=True, kind=kind)
    if table.find(option) or "=" not in option:
        return Choice(option, [table.require(option)], option, kind=kind)
    name, _, listed = option.partition("=")
    columns = [table.require(column) for column in ([listed] if table.find(listed) else listed.split(","))]
    if len(columns) > 1 or (kind != "single" and table.holds_flags(columns[0])):
        return Choice(name.strip(), columns, option, flags=True, kind=kind or "multi")
    return Choice(name.strip(), columns, option, kind=kind)


def _are_flags(table: Table, columns: list[str]) -> bool:
    return len(columns) > 1 and all(map(table.holds_flags, columns))


def _only_choice(table: Table, candidates: list[str]) -> Choice:
    if not candidates:
        raise BadInput(f"{table.source} has no label column. Add one beside the path column.")
    if len(candidates) == 1 and not table.doubt:
        return Choice(candidates[0], candidates, candidates[0])
    if _are_flags(table, candidates):
        return Choice(LABEL_COLUMN, candidates, LABEL_COLUMN, flags=True)
    values = {column: set(table.columns[column]) - {"", NOT_LABELLED} for column in candidates}
    flags = [column for column in candidates if table.holds_flags(column)]
    options = [column for column in candidates if len(flags) < 2 or column not in flags]
    readings = [
        Reading(f"{column}: {first_few([_shown(value) for value in sorted(values[column])], 4)}", [option])
        for column in sorted(options, key=lambda column: (len(values[column]) < 2, len(values[column])))
        if column in table.literal or not are_measurements(values[column])
        for option in [f"{LABEL_COLUMN}={column}" if name_key(column) in RESERVED_NAMES else column]
    ]
    if len(flags) > 1:
        option = f"{LABEL_COLUMN}={','.join(flags)}:single" if is_one_hot(table, flags) else f"tags={','.join(flags)}"
        readings.insert(0, Reading("The 0/1 columns are the classes", [option]))
    if not readings:
        raise BadInput(
            f"{table.source} holds decimal numbers in {first_few(candidates, 12)}. {NO_REGRESSION} "
            "Add a column of classes."
        )
    question = (
        f"{table.source} has several columns that could be labels: {first_few(candidates, 12)}. Name each head with "
        "--label, and a column that ties photos together with --group. For example:"
    )
    raise AmbiguousData(table.doubt or question, table.source, readings)


def _shown(cell: str) -> str:
    return (without_secrets(cell) if is_url(cell) else cell)[:30]


def _match_model(table: Table, asked: list[Choice], candidates: list[str], heads: Sequence[Head]) -> list[Choice]:
    by_name = {name_key(head.name): head for head in heads}

    def names_in(choice: Choice) -> set[str]:
        cells = choice.columns if choice.flags else set(table.columns[choice.columns[0]])
        return {name_key(name) for cell in cells for name in cell.split("|")}

    def columns_of(head: Head) -> Choice | None:
        if column := table.find(head.name):
            return Choice(head.name, [column], column)
        flags = [column for column in candidates if name_key(column) in head.positions() and table.holds_flags(column)]
        if flags and not head.multi and _are_flags(table, candidates) and is_one_hot(table, candidates):
            flags = candidates  # A class that the model lacks counts as an error.
        fits = len(flags) > (0 if head.multi else 1)
        return Choice(head.name, flags, f"{head.name}={','.join(flags)}", flags=True) if fits else None

    def renamed(choice: Choice) -> Choice:
        head = by_name.get(name_key(choice.name))
        if head is None:
            fitting = [head for head in heads if len(heads) == 1 or names_in(choice) & head.positions().keys()]
            if len(fitting) != 1:
                raise BadInput(
                    f"The model has no head {choice.name!r}. {suggest(choice.name, (head.name for head in heads))} "
                    "Tie a column to a head with --label HEAD=COLUMN."
                )
            head = fitting[0]
        return replace(choice, name=head.name, flags=choice.flags and (head.multi or len(choice.columns) > 1))

    if asked:
        return [renamed(choice) for choice in asked]
    choices = [Choice(column, [column], column) for column in candidates]
    if table.doubt:
        choices = [choice for choice in choices if any(names_in(choice) & head.positions().keys() for head in heads)]
        return [renamed(choices[0] if len(choices) == 1 else _only_choice(table, candidates))]
    if matches := [choice for head in heads if (choice := columns_of(head))]:
        return matches
    if len(choices) != 1:
        raise BadInput(
            f"{table.source} has no column for the model's heads ({first_few([head.name for head in heads])}). "
            f"Name one of {first_few(candidates, 12)} with --label HEAD=COLUMN."
        )
    return [renamed(choices[0])]
