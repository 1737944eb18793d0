"""What the transport loss charges for taking one class for another: one minus their mean cosine similarity."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize

from potstill.config import HeadSettings
from potstill.data.catalog import Catalog
from potstill.data.cells import read_cells
from potstill.errors import BadInput, first_few
from potstill.models.text import class_vectors, has_text_tower
from potstill.spec import Head, name_key
from potstill.training.context import RunContext
from potstill.training.plan import TeacherPlan

_PROTOTYPES = 8
_MOST_COST = 2


def stated_costs(
    head: Head, rule: HeadSettings, teachers: Sequence[TeacherPlan], context: RunContext
) -> np.ndarray | None:
    """The costs from a file or from text. Those that need a pass over the images are left to `prototype_costs`."""
    if rule.cost_file:
        return _read_costs(rule.cost_file, head)
    if rule.costs != "text":
        return None
    source = next((plan.source for plan in teachers if not plan.ready and has_text_tower(plan.source)), None)
    if source is None:
        raise BadInput(f"heads.{head.name}.costs is text, and no teacher has a text tower. Add a SigLIP teacher.")
    return _from_means(class_vectors(source, head, rule.words, context.store))


def prototype_costs(head: Head, teacher: TeacherPlan, train: Catalog, context: RunContext) -> np.ndarray:
    """The costs from this teacher's features of a few training images of each class."""
    rows = [np.flatnonzero(column == 1)[:_PROTOTYPES] for column in train.targets[head.name].T]
    vectors = normalize(teacher.embedder.features(train.photos.take(np.concatenate(rows)), context)[:])
    by_class = np.split(vectors, np.cumsum([len(of_class) for of_class in rows])[:-1])
    return _from_means(np.stack([of_class.sum(axis=0) / max(1, len(of_class)) for of_class in by_class]))


def _from_means(means: np.ndarray) -> np.ndarray:
    costs = (1 - means @ means.T).astype(np.float32)
    np.fill_diagonal(costs, 0)
    return costs


def _read_costs(source: Path, head: Head) -> np.ndarray:
    header, rows, lines = read_cells(source, name_key(head.classes[0]))
    columns = {name_key(name): at for at, name in enumerate(header) if at}
    by_class = {name_key(row[0]): (row, line) for row, line in zip(rows, lines, strict=True)}
    if absent := [name for name in head.classes if name_key(name) not in columns.keys() & by_class.keys()]:
        raise BadInput(
            f"{source} lacks a row or a column for: {first_few(absent)}. Name each class in the first row and column."
        )
    costs = np.zeros((len(head.classes),) * 2, np.float32)
    for answer, truth in np.ndindex(costs.shape):
        row, line = by_class[name_key(head.classes[answer])]
        cell = row[columns[name_key(head.classes[truth])]]
        most = 0 if answer == truth else _MOST_COST
        try:
            costs[answer, truth] = float(cell.replace(",", "."))
        except ValueError:
            costs[answer, truth] = np.nan
        if not 0 <= costs[answer, truth] <= most:
            wanted = f"a number from 0 to {most}" if most else "0, since a right answer costs nothing"
            raise BadInput(
                f"{source}, line {line}: the cost under {head.classes[truth]!r} is {cell!r}. Write {wanted}."
            )
    return costs
