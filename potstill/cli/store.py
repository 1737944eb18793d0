"""`potstill store`."""

from typing import Annotated

from typer import Option

from potstill.cli import options as shared
from potstill.cli.printing import show_result
from potstill.progress import say


def store(
    prune: Annotated[
        bool, Option("--prune", help="Delete the cached work. Later runs compute again what they need.")
    ] = False,
    keep_days: Annotated[float, Option(help="With --prune, keep what was used in this many days.")] = 0,
    as_json: shared.AsJson = False,
) -> None:
    """Show the store's size, or prune it."""
    from potstill import store_usage
    from potstill.report.measurements import store_tables
    from potstill.store import Store

    if prune:
        say(f"Freed {store_usage.prune(Store(), keep_days) / 1e6:,.1f} MB.")
    show_result(store_usage.usage(Store()), as_json, store_tables)
