"""What `audit` and `label` return."""

from typing import Any, TypedDict


class SuspectRow(TypedDict):
    """One finding of an audit, as a row of `suspects.csv`. A value that does not apply is empty."""

    path: str
    """The image, as the table's cell names it. For a folder, its path from there."""
    kind: str
    """What was found, such as `wrong_label`, `leak` or `unreadable`."""
    label: str
    """The label that the data gives the image."""
    suggestion: str
    """The label that the teachers would give it."""
    score: float
    """From 0 to 1, higher for a surer finding. It ranks the findings of one kind."""
    head: str
    """The head whose label is meant."""
    detail: str
    """How the image is tied to the related one, or why it cannot be read."""
    related: str
    """The other image of a copy or a leak, named like `path`."""
    row: int | None
    """Its row in the table, where the header is row 1. None if the data is not one table."""
    file: str
    """The image's file or URL, as potstill opened it."""


class AuditResult(TypedDict):
    """What `audit` returns."""

    out: str
    """The folder that holds `suspects.csv` and `audit.html`."""
    images: int
    """How many images were audited, unreadable ones included."""
    notes: list[str]
    """Remarks on how the data was read, and on labels that could not be judged."""
    counts: dict[str, int]
    """The number of findings of each kind that has any."""
    suspects: list[SuspectRow]
    """All findings, with the most harmful kind first and the surest first within a kind."""


class LabelResult(TypedDict):
    """What `label` returns."""

    out: str
    """The table that was written."""
    page: str
    """The page on which the least certain rows can be checked."""
    rows: list[dict[str, Any]]
    """Its rows: `path`, the label column, that column's `_confidence`, `labelled_by` and the `review` rank."""
    review: list[dict[str, Any]]
    """The rows that are most worth checking by hand, with the least sure first."""
    notes: list[str]
    """Remarks on the photos, such as files that could not be read."""
