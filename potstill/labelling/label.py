"""`potstill.label`: checks the classes, has a model label the photos, and writes the table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from potstill.config import HeadSettings, Recipe, TableSettings
from potstill.config.resolve import Overrides, likely_recipe
from potstill.data.catalog import folder_photos
from potstill.data.fingerprints import copy_sets
from potstill.data.labels import BY_MODEL, LABELLED_BY_COLUMN, NOT_LABELLED, UNKNOWN
from potstill.data.photos import Photos
from potstill.data.stored_frames import Frame, stored
from potstill.data.tables import read_table
from potstill.errors import BadInput, suggest
from potstill.labelling.editable import read_editable
from potstill.labelling.results import LabelResult
from potstill.labelling.review import REVIEW_COLUMN, Doubt, likeliest, write_review
from potstill.locations import Location, is_url, locate
from potstill.outputs import Output, PathLike
from potstill.progress import say
from potstill.run_folder import plain_name
from potstill.runtime.writing import write_csv
from potstill.spec import Head, name_key
from potstill.store import Store
from potstill.training.recipes import training_recipe

_REVIEW_SHARE = 0.05
_LEAST_TO_REVIEW = 10


def label(
    images: PathLike | Frame,
    classes: str | Sequence[str],
    out: PathLike | None = None,
    *,
    descriptions: Mapping[str, str | Sequence[str]] | None = None,
    column: str = "label",
    refine: bool = True,
    url: str | None = None,
    model: str | None = None,
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
) -> LabelResult:
    """Write a table of model-made labels for a folder of photos, which `run` and `audit` take, and a page to check it.

    The teachers' text tower reads the classes, unless `url` and `model` name a vision-language model to ask.
    `descriptions` says in words what some classes look like, `column` names the table's label column, and `refine`
    improves the text tower's labels by self-training.
    """
    images = stored(images)
    folder = locate(images)
    store = Store()
    table = Path(out) if out else Path(f"{plain_name(folder.resolve().name)}-labels.csv")
    head = _head(column, classes)
    words = _words(head, descriptions or {})
    if bool(url) != bool(model):
        raise BadInput("--url and --model only work together. Give both, or neither to label on this machine.")
    if table.suffix.lower() != ".csv":
        raise BadInput(f"--out {table} has no known format. End it with .csv.")
    output = Output(table, "label")
    page = Output(table.with_name(f"{table.stem}-review.html"), "label")
    output.check()
    page.check()
    notes: list[str] = []
    white = likely_recipe(images, preset, {"device": device}, overrides).data.white
    photos = folder_photos([folder], store, notes, white)
    if url and model:
        from potstill.labelling.prompted import Endpoint

        labeller = model
        answers, confidences = Endpoint(url, model, head, words).label(photos, store)
        scores = None
    else:
        recipe = training_recipe(images, preset, {"device": device}, overrides)
        labeller, scores = _from_text(photos, head, words, refine, recipe, store)
        answers, confidences = scores.argmax(axis=1), scores.max(axis=1)
    rank = _review_ranks(answers, confidences)
    rows = [
        {
            "path": _cell_for(path, table.parent.resolve()),
            column: head.classes[answer] if answer >= 0 else NOT_LABELLED,
            f"{column}_confidence": None if answer < 0 or np.isnan(confidence) else float(confidence),
            LABELLED_BY_COLUMN: f"{BY_MODEL}: {labeller}",
            REVIEW_COLUMN: rank.get(row),
        }
        for row, (path, answer, confidence) in enumerate(zip(photos.paths, answers, confidences, strict=True))
    ]
    with output.replacing() as partial:
        write_csv(partial, list(rows[0]), rows)
    with page.replacing() as partial:
        editable = read_editable(read_table(table), TableSettings(source=table, labels=[f"{column}:single"]))
        doubts = [_doubt(row, head, answers[row], confidences[row], scores) for row in rank]
        lead = f"The {len(doubts):,} least certain of the {len(rows):,} model-made labels in {table}."
        write_review(partial, "Label review", [lead, *notes], doubts, editable, photos.paths, photos.white)
    for note in notes:
        say(f"  {note}")
    return LabelResult(out=str(table), page=str(page.path), rows=rows, review=[rows[row] for row in rank], notes=notes)


def _cell_for(photo: Location, folder: Path) -> str:
    """A URL without its credentials, or a path from the table's folder."""
    if is_url(text := str(photo)):
        return text
    return Path(os.path.relpath(Path(text).parent.resolve() / photo.name, folder)).as_posix()


def _doubt(row: int, head: Head, answer: int, confidence: float, scores: np.ndarray | None) -> Doubt:
    if answer < 0:
        return Doubt(row, head, "The model gave no answer", np.full(len(head.classes), UNKNOWN))
    targets = np.arange(len(head.classes)) == answer
    doubt = Doubt(row, head, "The model is not sure", targets, remarks=[f"Its confidence is {confidence:.0%}."])
    return doubt if scores is None else replace(doubt, likeliest=likeliest(scores[row]))


def _review_ranks(answers: np.ndarray, confidences: np.ndarray) -> dict[int, int]:
    """A rank from 1 for the rows most worth checking: first those without an answer, then the least confident."""
    doubt = np.where(answers < 0, 2, np.nan_to_num(1 - confidences, nan=0))
    count = max(_LEAST_TO_REVIEW, round(_REVIEW_SHARE * len(doubt)))
    rows = np.argsort(-doubt, kind="stable")[:count]
    return {row: rank for rank, row in enumerate(rows[doubt[rows] > 0].tolist(), 1)}


def _head(column: str, classes: str | Sequence[str]) -> Head:
    names = [name.strip() for name in (classes.split(",") if isinstance(classes, str) else classes) if name.strip()]
    if len(names) < 2 or len(set(map(name_key, names))) < len(names):
        raise BadInput(f"--classes is {', '.join(names)!r}. Give two or more different names, as in kitchen,bedroom.")
    if odd := [name for name in names if "|" in name or name == NOT_LABELLED]:
        raise BadInput(f"A class cannot be named {odd[0]!r}, since | and ? have a meaning in tables. Rename it.")
    key = name_key(column)
    if key in ("", "path", "split") or key.endswith(("review", "confidence", LABELLED_BY_COLUMN)):
        raise BadInput(f"The label column cannot be named {column!r}. Give --column another name.")
    return Head(name=column, kind="single", classes=tuple(names))


def _words(head: Head, descriptions: Mapping[str, str | Sequence[str]]) -> dict[str, list[str]]:
    for name in descriptions:
        if name_key(name) not in head.positions():
            raise BadInput(f"{name!r} has a description, but is not one of the classes. {suggest(name, head.classes)}")
    return {
        head.classes[head.columns([name])[0]]: [texts] if isinstance(texts, str) else list(texts)
        for name, texts in descriptions.items()
    }


def _from_text(
    photos: Photos, head: Head, words: dict[str, list[str]], refine: bool, recipe: Recipe, store: Store
) -> tuple[str, np.ndarray]:
    """The name of the first teacher that reads text, and each photo's probability for each class."""
    from potstill.labelling.judges import make_judges, untuned_teachers
    from potstill.labelling.zero_shot import label_scores
    from potstill.models.devices import using_torch

    recipe = recipe.model_copy(update={"heads": {head.name: HeadSettings(words=words)}})
    with using_torch():
        teachers, context = untuned_teachers(recipe, (head,), store)
        readers = [teacher for teacher in teachers if teacher.zero_shot]
        if not readers:
            raise BadInput("No teacher has a text tower to read the classes with. Add a SigLIP teacher, or give --url.")
        judges = make_judges(teachers if refine else readers, head, photos, context)
        scores = label_scores(head, judges, copy_sets(photos.fingerprints), refine)
    return Path(readers[0].settings.backbone).name, scores
