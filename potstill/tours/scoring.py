"""Tour error on listings whose rooms are known."""

from typing import Any

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.rooms import NO_ROOM
from potstill.evaluation.metrics import share_estimate
from potstill.predictions import Predictions
from potstill.spec import EMBEDDING_NAME, ModelSpec
from potstill.tours.corrections import corrections
from potstill.tours.grouping import RoomGrouper


def tour_error(spec: ModelSpec, predictions: Predictions, catalog: Catalog) -> dict[str, Any] | None:
    """The share of photos that must be moved, with an interval that resamples listings, and that of types alone.

    None where no photo's room is known, or the model makes no tours.
    """
    if spec.same_room is None or (catalog.rooms == NO_ROOM).all():
        return None
    guide = RoomGrouper.of(spec)
    scores, embeddings = predictions.scores[guide.head.name], predictions.scores[EMBEDDING_NAME]
    order, counts = np.argsort(catalog.listings, kind="stable"), []
    for rows in np.split(order, np.flatnonzero(np.diff(catalog.listings[order])) + 1):
        true, toured = catalog.rooms[rows], guide.rooms(scores[rows], embeddings[rows])[0]
        if photos := int((true != NO_ROOM).sum()):
            counts.append((corrections(toured, true), corrections(scores[rows].argmax(axis=1), true), photos))
    moved, by_type, total = np.array(counts).T
    facts = {"listings": len(counts), "photos": int(total.sum()), "by_type_alone": float(by_type.sum() / total.sum())}
    return vars(share_estimate(moved, total)) | facts
