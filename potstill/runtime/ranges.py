"""NVTX ranges, which label potstill's steps in Nsight. The GPU extras bring the library; without it they do nothing."""

from contextlib import AbstractContextManager, nullcontext

try:
    import nvtx
except ImportError:
    nvtx = None


def marked(step: str) -> AbstractContextManager[object]:
    """A context that shows in Nsight as a range with this name."""
    return nvtx.annotate(step, domain="potstill") if nvtx else nullcontext()
