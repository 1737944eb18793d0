"""The `potstill` program: its commands, and how errors become exit codes."""

import io
import os
import sys
import traceback
from typing import Annotated

import typer

from potstill import __version__
from potstill.cli import (
    audit,
    bench,
    doctor,
    evaluate,
    export,
    gate,
    import_model,
    label,
    predict,
    profile,
    register,
    run,
    serve,
    store,
    sweep,
    tour,
)
from potstill.data.readings import AmbiguousData
from potstill.errors import CannotMeasure, PotstillError
from potstill.progress import say, show_messages

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    run.demo,
    run.run,
    import_model.import_model,
    predict.predict,
    evaluate.evaluate,
    export.export,
    bench.bench,
    profile.profile,
    gate.gate,
    register.register,
    audit.audit,
    label.label,
    serve.serve,
    tour.tour,
    sweep.sweep,
    store.store,
    doctor.doctor,
):
    # `import` cannot be the name of a function.
    app.command(_command.__name__.removesuffix("_model"))(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"potstill {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version, and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Turn labelled photos into one small, fast, checked image classifier.

    The exit code is 0 on success, 1 if a gate or parity check failed, 2 for bad usage or input, and 3 if
    potstill could not measure or decide.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, by default on `sys.argv`, and exit with the code that fits the outcome."""
    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(arguments, prog_name="potstill")
    except PotstillError as error:
        if isinstance(error, AmbiguousData):
            error.offer_for(["potstill", *(sys.argv[1:] if arguments is None else arguments)])
        say(f"Error: {error}", always=True)
        sys.exit(error.exit_code)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        say(
            f"Error: {place}{error.strerror or error}. Check the path, its permissions and the free disk space.",
            always=True,
        )
        bad_path = isinstance(
            error, FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
        )
        sys.exit(PotstillError.exit_code if bad_path else CannotMeasure.exit_code)
    except MemoryError:
        say("Error: This machine ran out of memory. Close other programs, or give fewer images at once.", always=True)
        sys.exit(CannotMeasure.exit_code)
    except Exception:
        # Python's own exit code would be 1, which a CI job reads as a model that failed its gate.
        traceback.print_exc()
        sys.exit(CannotMeasure.exit_code)
