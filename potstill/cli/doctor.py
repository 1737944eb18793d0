"""`potstill doctor`."""

import json
from typing import Annotated

from typer import Option

from potstill.cli import options as shared
from potstill.cli.printing import show_result
from potstill.errors import CheckFailed


def doctor(
    selftest: Annotated[
        bool, Option("--selftest", help="Also train, export and run two tiny models. It needs no network or data.")
    ] = False,
    as_json: shared.AsJson = False,
) -> None:
    """List the backends that work here, and why the others do not."""
    if selftest:
        _run_selftest(as_json)
        return
    from potstill.benchmarks.doctor import examine
    from potstill.report.measurements import doctor_tables

    show_result(examine(), as_json, doctor_tables)


def _run_selftest(as_json: bool) -> None:
    from potstill.selftest.run import selftest

    result = selftest()
    print(json.dumps(result, indent=1) if as_json else f"\n```text\n{result['report']}\n```")
    if not result["passed"]:
        raise CheckFailed("The self-test failed. If its output does not say what to do, paste it into a bug report.")
