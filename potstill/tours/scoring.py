"""Tour error on listings whose rooms are known."""

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.rooms import NO_ROOM
from potstill.evaluation.metrics import share_estimate
from potstill.predictions import Predictions
from potstill.spec import ModelSpec
from potstill.tours.corrections import corrections
from potstill.tours.grouping import RoomGrouper, tour_embedding
from potstill.tours.results import TourError


def tour_error(spec: ModelSpec, predictions: Predictions, catalog: Catalog) -> TourError | None:
    """The share of photos that must be moved, with an interval that resamples listings, and that of types alone.

    None where no photo's room is known, or the model makes no tours.
    """
    if tour_embedding(spec) is None or (catalog.rooms == NO_ROOM).all():
        return None
    grouper = RoomGrouper.of(spec)
    scores = predictions.scores[grouper.head.name]
    embeddings = predictions.scores[grouper.output]
    order = np.argsort(catalog.listings, kind="stable")
    counts = []
    for rows in np.split(order, np.flatnonzero(np.diff(catalog.listings[order])) + 1):
        true_rooms = catalog.rooms[rows]
        predicted_rooms, _ = grouper.rooms(scores[rows], embeddings[rows])
        if known := int((true_rooms != NO_ROOM).sum()):
            types = scores[rows].argmax(axis=1)
            counts.append((corrections(predicted_rooms, true_rooms), corrections(types, true_rooms), known))
    moved, moved_by_type, photos = np.array(counts).T
    estimate = share_estimate(moved, photos)
    return TourError(
        value=estimate.value,
        low=estimate.low,
        high=estimate.high,
        listings=len(counts),
        photos=int(photos.sum()),
        by_type_alone=float(moved_by_type.sum() / photos.sum()),
    )
