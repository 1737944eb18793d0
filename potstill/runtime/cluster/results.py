"""What `predict_on_ray` returns."""

from typing import TypedDict


class ClusterResult(TypedDict):
    """A finished job."""

    out: str
    """The folder of Parquet files."""
    model_id: str
    """The model's short id."""
    parts: int
    """How many Parquet files the folder now has."""
    skipped_parts: int
    """How many of those an earlier call had finished."""
    labelled: int
    """The images that this call has labelled."""
    failed: int
    """The images for which this call has written an `error`."""
    images_per_worker_second: float | None
    """One worker's speed while it had a part, with reading and writing. None if nothing was left to do."""
