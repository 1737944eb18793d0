"""How long a fetch may take, and when it is tried again."""

import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from potstill.errors import BadInput

FETCHES_AT_ONCE = 64
LEAST_BYTES_PER_SECOND = 2**13
"""A slower answer counts as timed out, so that no trickle can hold a command up for ever."""

_DEFAULT_TIMEOUT = 20.0
_PAUSES = (0.25, 1.0, 3.0)
_FURTHER_PAUSES_IF_THROTTLED = (3.0,) * 8
_FAILURES_OF_DEAD_HOST = 16
_TIMEOUTS_OF_DEAD_HOST = 3


class Passing(OSError):
    """A failure that another attempt may not meet. `pause` is how long the server asked to be left alone."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


class Throttled(Passing):
    """The server has the file, but wants fewer requests."""


def timeout() -> float:
    """The seconds for which a server may stay silent."""
    text = os.environ.get("POTSTILL_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise BadInput(f"POTSTILL_TIMEOUT is {text!r}. Set it to a number of seconds, such as 60.")
    return float(text)


@dataclass
class _Health:
    """How a host has answered. Without this, a million URLs of a dead one would each wait for their timeouts."""

    failures: int = 0
    """Files that were given up on since the last answer."""
    answered_at: float = float("-inf")
    tried_at: float = 0.0
    cause: str = ""

    def is_dead(self, now: float) -> bool:
        if self.failures < _FAILURES_OF_DEAD_HOST:
            return False
        # One file in each timeout is still tried, which shows when the host is back.
        return now - self.answered_at > _TIMEOUTS_OF_DEAD_HOST * timeout() and now - self.tried_at < timeout()


_HEALTH: dict[str, _Health] = defaultdict(_Health)
_HEALTH_LOCK = threading.Lock()


def with_retries[Result](host: str, attempt: Callable[[], Result]) -> Result:
    """What `attempt` returns. It is called again, after growing pauses, while it raises `Passing`."""
    with _HEALTH_LOCK:
        health = _HEALTH[host]
        if health.is_dead(time.monotonic()):
            raise Passing(f"not tried, since the last {health.failures} files of this host failed: {health.cause}")
        health.tried_at = time.monotonic()
    attempts = 0
    while True:
        attempts += 1
        try:
            result = attempt()
        except Passing as failure:
            pauses = _PAUSES + _FURTHER_PAUSES_IF_THROTTLED if isinstance(failure, Throttled) else _PAUSES
            if attempts > len(pauses):
                with _HEALTH_LOCK:
                    health.failures += 1
                    health.tried_at, health.cause = time.monotonic(), str(failure)
                raise Passing(f"{failure}, in {attempts} attempts") from None
            time.sleep(max(pauses[attempts - 1] * random.uniform(0.5, 1.5), min(failure.pause, timeout())))
        except OSError:
            health.failures, health.answered_at = 0, time.monotonic()
            raise
        else:
            health.failures, health.answered_at = 0, time.monotonic()
            return result
