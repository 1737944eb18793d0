"""One check's outcome, and the verdict that follows from all."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "undecided"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    value: float | None = None
    limit: float | None = None
    interval: tuple[float, float] | None = None
    images_needed: int | None = None


def held(condition: bool) -> Status:
    return "pass" if condition else "fail"


def verdict(checks: Iterable[Check]) -> Status:
    statuses = {check.status for check in checks}
    return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "undecided"
