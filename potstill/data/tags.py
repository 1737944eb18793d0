"""The class names in a column's cells, however several of them are joined."""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from potstill.data.readers.table import NO_CLASS
from potstill.spec import name_key

Kind = Literal["single", "multi", "words"]
"""What a user can say of a column: a cell is one class, holds tags, or holds tags with spaces between them."""

SPACE = " "
_PUNCTUATION = ("\n", "\t", ";", ",", "\N{FULLWIDTH COMMA}", "\N{IDEOGRAPHIC COMMA}")
# These also stand inside many names, so they need stronger evidence.
_WEAK_SEPARATORS = ("+", "/", "&", SPACE)

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set)?\((.*)\)", re.DOTALL)
_CHOICES_KEY = re.compile(r"""\{\s*["']choices["']\s*:\s*(.*)\}""", re.DOTALL)
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_NUMBER = re.compile(r"[$€£]?[-+]?(\d+([.,]\d+)?|\.\d+)(e[-+]?\d+)?( ?[%€])?")

_Parts = tuple[str, ...]


@dataclass(frozen=True)
class Spelling:
    """How a column's cells are read."""

    names: Mapping[str, list[str]]
    """The class names in each different cell."""
    multi: bool
    separator: str | None = None
    """What was found to join the tags, if it is not `|` or a list."""
    unclear: bool = False
    """Whether that separator could as well be part of the names."""


def read_spelling(cells: Collection[str], kind: Kind | None = None, classes: Collection[str] = ()) -> Spelling:
    """Find how these different cells join their tags, if they do. `classes` are a model's, as `name_key`s."""
    lists = {cell: listed for cell in cells if (listed := _quoted_list(cell)) is not None}
    if lists or any("|" in cell for cell in cells):
        lists |= {cell: [] for cell in cells if _inside_brackets(cell) == ""}
        names = {cell: lists[cell] or [NO_CLASS] if cell in lists else _split(cell, "|") for cell in cells}
        return _with_vectors_expanded(Spelling(names, multi=True))
    if kind == "single" or all(name_key(cell) in classes for cell in cells):
        return split_at_bars(cells)
    insides = {cell: inside for cell in cells if (inside := _inside_brackets(cell)) is not None}
    if len(insides) == len(cells):
        return _read_bare_lists(insides, kind, classes)
    separator, unclear = (SPACE, False) if kind == "words" else _find_separator(cells, kind == "multi", classes)
    if separator is None:
        return split_at_bars(cells)
    names = {cell: [cell] if name_key(cell) in classes else _split(cell, separator) for cell in cells}
    return _with_vectors_expanded(Spelling(names, True, separator, unclear))


def split_at_bars(cells: Collection[str]) -> Spelling:
    """The reading in which only `|` joins tags."""
    return Spelling({cell: _split(cell, "|") for cell in cells}, any("|" in cell for cell in cells))


def are_measurements(cells: Collection[str]) -> bool:
    """Whether these different cells are numbers, apart from a stray word, and not all of them whole."""
    numbers = [key for key in map(name_key, cells) if _NUMBER.fullmatch(key)]
    return len(numbers) >= 0.9 * len(cells) and any("." in key or "," in key for key in numbers)


def holds_objects(cell: str) -> bool:
    """Whether a cell is a JSON or Python object, or a list of them, other than Label Studio's choices."""
    return bool(_OBJECT.match(cell)) and _quoted_list(cell) is None


def _split(cell: str, separator: str) -> list[str]:
    parts = cell.split(None if separator == SPACE else separator)
    return [part.strip() for part in parts if part.strip()]


def _inside_brackets(cell: str) -> str | None:
    match = _BRACKETED.fullmatch(cell)
    return match and match[match.lastindex or 0].strip()


def _read_bare_lists(insides: Mapping[str, str], kind: Kind | None, classes: Collection[str]) -> Spelling:
    """Lists without quotes, such as `{a,b}` or NumPy's `[3 17]`. `insides` has each cell without its brackets."""
    filled = set(insides.values()) - {""}
    if any("," in inside for inside in filled):
        kind = "multi"
    elif all(re.fullmatch(r"[\d.\s]+", inside) for inside in filled):
        kind = "words"
    inner = read_spelling(filled, kind, classes)
    names = {cell: inner.names[inside] if inside else [NO_CLASS] for cell, inside in insides.items()}
    return replace(inner, names=names, multi=inner.multi or inner.separator is None)


def _quoted_list(cell: str) -> list[str] | None:
    """The names in a list as JSON, Python, NumPy, R or Label Studio writes it, or None for any other cell."""
    choices = _CHOICES_KEY.fullmatch(cell)
    inside = _inside_brackets(choices[1].strip() if choices else cell)
    if not inside or _QUOTED.sub("", inside).strip(", \n"):
        return None
    try:
        # One by one, because Python would join the neighbours in NumPy's `['a' 'b']`.
        names = [json.loads(text) if text[0] == '"' else ast.literal_eval(text) for text in _QUOTED.findall(inside)]
    except (ValueError, SyntaxError):
        return None
    return [name.strip() for name in names if name.strip()]


def _with_vectors_expanded(spelling: Spelling) -> Spelling:
    """In cells such as `[0, 1, 0]`, the classes are the positions of the ones."""
    vectors = {cell: [name_key(name).removesuffix(".") for name in names] for cell, names in spelling.names.items()}
    lengths = set(map(len, vectors.values()))
    if len(lengths) != 1 or lengths == {1} or any(set(vector) - {"0", "1"} for vector in vectors.values()):
        return spelling
    names = {cell: [str(at) for at, flag in enumerate(vector) if flag == "1"] for cell, vector in vectors.items()}
    multi = any(len(positions) != 1 for positions in names.values())
    return replace(spelling, names={cell: found or [NO_CLASS] for cell, found in names.items()}, multi=multi)


def _find_separator(cells: Collection[str], are_tags: bool, classes: Collection[str]) -> tuple[str | None, bool]:
    """What joins the tags, if anything does, and whether that is unclear."""
    for separator in (*_PUNCTUATION, *_WEAK_SEPARATORS):
        if not any(separator in cell for cell in cells):
            continue
        values = {tuple(map(name_key, _split(cell, separator))) for cell in cells if name_key(cell) not in classes}
        if classes:
            if any(part in classes for parts in values if len(parts) > 1 for part in parts):
                return separator, False
        elif separator in _PUNCTUATION and are_tags:
            return separator, False
        elif (verdict := _judge(values, separator in _PUNCTUATION)) != "names":
            return separator, verdict == "unclear"
    return None, False


def _judge(values: set[_Parts], is_punctuation: bool) -> Literal["tags", "names", "unclear"]:
    """Tags turn up in ever new company, so they make more values than there are tags. The words of names do not."""
    joined = [parts for parts in values if len(parts) > 1]
    if not joined:
        return "names"
    uses = Counter(part for parts in values for part in set(parts))
    recombined = sum(all(uses[part] > 1 for part in parts) for parts in joined) / len(joined)
    if is_punctuation:
        if recombined >= 0.5 and not _fill_slots(values):
            return "tags"
        shared = sum(any(uses[part] > 1 for part in parts) for parts in joined) / len(joined)
        return "unclear" if shared >= 0.25 else "names"
    if _fill_slots(values) or recombined < (0.5 if len(values) >= len(uses) else 0.9):
        return "names"
    all_stand_alone = len(joined) > 1 and all((part,) in values for parts in joined for part in parts)
    many_combinations = recombined >= 0.9 and len(values) >= 2 * len(uses) and len(set(map(len, values))) > 1
    return "tags" if all_stand_alone or (many_combinations and not _has_phrase(values, uses)) else "unclear"


def _fill_slots(values: set[_Parts]) -> bool:
    """Whether each part keeps one place in names of one length, as in `fresh apple` and `rotten pear`."""
    places = defaultdict(set)
    for parts in values:
        for at, part in enumerate(parts):
            places[part].add((at, len(parts)))
    return len(set(map(len, values)) - {1}) == 1 and all(len(found) == 1 for found in places.values())


def _has_phrase(values: set[_Parts], uses: Counter[str]) -> bool:
    """Whether a word is followed by the same word in all of several values, as `living` is by `room`."""
    neighbours = Counter(pair for parts in values for pair in set(pairwise(parts)))
    return any(count == uses[first] > 2 for (first, _), count in neighbours.items())
