"""One check's outcome, and the verdict that follows from all."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from potstill.benchmarks.results import Status


@dataclass(frozen=True)
class Check:
    """One line of a gate's result."""

    name: str
    status: Status
    detail: str
    value: float | None = None
    limit: float | None = None
    interval: tuple[float, float] | None = None
    images_needed: int | None = None

    def needing(self, needed: int, present: int) -> "Check":
        """This check as undecided, with the number of images that would decide it."""
        detail = f"{self.detail}. About {needed:,} images are needed to decide, not {present:,}"
        return replace(self, status="undecided", detail=detail, images_needed=needed)


def pass_if(condition: bool) -> Status:
    """A pass if the condition holds, and else a failure."""
    return "pass" if condition else "fail"


def no_images(name: str) -> Check:
    """The check of something that the data has no example of."""
    return Check(name, "undecided", "no image to measure this on; add some to the data")


def verdict(checks: Iterable[Check]) -> Status:
    """Fail if any check failed, pass if there are checks and all passed, and otherwise leave it undecided."""
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return "fail"
    return "pass" if statuses == {"pass"} else "undecided"
