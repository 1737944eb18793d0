"""What `potstill doctor --selftest --json` prints."""

from typing import Any, Literal, NotRequired, TypedDict


class SelfTestCheck(TypedDict):
    """One step for one model: its training, its export, or one way of running it."""

    model: str
    step: str
    """`train`, `export`, or a backend with its device and precision."""
    status: Literal["passed", "failed", "skipped"]
    detail: str
    """What was found, or why the step failed or was skipped."""
    latency_ms: NotRequired[float]
    """The median for one image."""
    images_per_second: NotRequired[float]


class SelfTestResult(TypedDict):
    """All checks, and the machine that they ran on."""

    passed: bool
    """Whether a model ran on at least one backend, and no check failed."""
    seconds: float
    checks: list[SelfTestCheck]
    machine: dict[str, Any]
    """The `hardware`, `system` and library `versions`."""
    report: str
    """The same as plain text, to paste into a bug report."""
