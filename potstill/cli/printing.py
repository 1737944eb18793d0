"""Printing a command's result."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from potstill.errors import PotstillError
from potstill.progress import speaks

if TYPE_CHECKING:
    from potstill.report.tables import Table

Result = Mapping[str, Any]


def show_result(result: Result, as_json: bool, tables: Callable[[Result], Iterable["Table"]]) -> None:
    """Print a result as JSON, or as the tables that `tables` makes of it."""
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        for table in tables(result):
            table.show()


def show_even_if_failed(work: Callable[[], Result], show: Callable[[Result], None]) -> None:
    """Do the work and show its result. If it raises an error that carries a result, show that and raise it again."""
    try:
        result = work()
        if speaks():
            show(result)
    except PotstillError as failure:
        if failure.result:
            show(failure.result)
        raise
