"""Changing a process-wide setting for a while, and leaving it as the host program had it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_loggers(*names: str) -> Iterator[None]:
    """Let only errors through these libraries' loggers. The name "" stands for the root logger."""
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    # A library that calls `logging.warning` would otherwise configure the root logger for good.
    placeholder = logging.NullHandler()
    for logger in loggers:
        logger.setLevel(logging.ERROR)
        logger.addHandler(placeholder)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
            logger.removeHandler(placeholder)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its load reports, which list a dual encoder's text tower as unused."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda make, given, named: make(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)
