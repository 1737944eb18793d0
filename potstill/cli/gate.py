"""`potstill gate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import CallbackParam, Exit, Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_result
from potstill.errors import CannotMeasure, CheckFailed, PotstillError

if TYPE_CHECKING:
    from potstill.outputs import Output


def _verdict_file(path: Path, kind: str) -> "Output":
    from potstill.outputs import Output
    from potstill.report.verdicts import JUNIT_SIGNATURE, MARKDOWN_SIGNATURE

    signature = JUNIT_SIGNATURE if kind == "junit" else MARKDOWN_SIGNATURE
    return Output(path, "gate", f"--{kind}", signature.encode())


def _discard(option: CallbackParam, path: Path | None) -> Path | None:
    """Delete an earlier verdict before anything else can go wrong, so that CI never shows it as this gate's."""
    if path:
        _verdict_file(Path(path), str(option.name)).discard()
    return path


def gate(
    model: shared.Model,
    data: Annotated[str, Option(help="Class folders, a label table or shards, by path or URL.", show_default=False)],
    baseline: shared.Baseline = None,
    policy: Annotated[Path | None, Option(help="A YAML file of limits.")] = None,
    as_json: shared.AsJson = False,
    junit: Annotated[
        Path | None, Option(help="Write the checks to this file as JUnit XML.", callback=_discard, is_eager=True)
    ] = None,
    markdown: Annotated[
        Path | None,
        Option(help="Write the checks to this file as Markdown, for a pull request.", callback=_discard, is_eager=True),
    ] = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
    rooms: shared.Rooms = None,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    baseline_precision: Annotated[
        str | None, Option(help="The precision to run the baseline in, if it differs from --precision.")
    ] = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Check a model's accuracy and speed. The exit code is 0 for a pass, 1 for a fail and 3 if undecided."""
    from potstill.report.verdicts import error_junit, error_markdown, gate_junit, gate_markdown, gate_tables

    options = shared.data_options(labels, group, root, empty, skip_missing)
    options |= {"rooms": rooms} | shared.running_options(backend, precision, device, threads)
    files = {kind: _verdict_file(path, kind) for kind, path in (("junit", junit), ("markdown", markdown)) if path}
    for file in files.values():
        file.check()

    def write(**texts: str) -> None:
        for kind, file in files.items():
            file.write_text(texts[kind])

    try:
        result = potstill.gate(
            model, data, baseline=baseline, policy=policy, baseline_precision=baseline_precision, **options
        )
    except PotstillError as error:
        write(junit=error_junit(str(error)), markdown=error_markdown(str(error)))
        raise
    write(junit=gate_junit(result), markdown=gate_markdown(result))
    show_result(result, as_json, gate_tables)
    raise Exit({"pass": 0, "fail": CheckFailed.exit_code, "undecided": CannotMeasure.exit_code}[result["verdict"]])
