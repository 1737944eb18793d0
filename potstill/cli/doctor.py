"""`potstill doctor`."""

from potstill.cli import options as shared
from potstill.cli.printing import show_result


def doctor(as_json: shared.AsJson = False) -> None:
    """List the backends that work here, and why the others do not."""
    from potstill.benchmarks.doctor import examine
    from potstill.report.measurements import doctor_tables

    show_result(examine(), as_json, doctor_tables)
