"""Commands that measure a model: bench, profile and gate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, CallbackParam, Exit, Option

import potstill
from potstill.cli import options as shared
from potstill.errors import CannotMeasure, CheckFailed, PotstillError

if TYPE_CHECKING:
    from potstill.outputs import Output

Baseline = Annotated[Path | None, Option(help="The model to compare with.")]
Timed = Annotated[Path, Argument(help="A model folder, or any ONNX file.", show_default=False)]


def bench(
    model: Timed,
    images: shared.Images = None,
    batch_size: Annotated[list[int] | None, Option(help="Repeatable. By default 1, 8 and 32.")] = None,
    price_per_hour: Annotated[
        float | None, Option(help="The machine's price, for the cost per million images.")
    ] = None,
    seconds: Annotated[float, Option(help="How long to measure each figure.")] = 1.0,
    as_json: shared.AsJson = False,
    backend: Annotated[list[str] | None, Option(help="onnxruntime, tensorrt, openvino or torch. Repeatable.")] = None,
    precision: Annotated[list[str] | None, Option(help="fp32, fp16 or int8. Repeatable.")] = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Measure latency, throughput, memory and cost."""
    from potstill.report.measurements import bench_tables

    running = shared.running_options(backend, precision, device, threads)
    result = potstill.bench(
        model, images=images, batch_sizes=batch_size, price_per_hour=price_per_hour, seconds=seconds, **running
    )
    shared.show(result, as_json, bench_tables)


def profile(
    model: Timed,
    images: shared.Images = None,
    baseline: Baseline = None,
    out: Annotated[Path | None, Option(help="A folder for profile.json and trace.json, which Perfetto opens.")] = None,
    batch_size: Annotated[int | None, Option(help="By default what `predict` uses.")] = None,
    as_json: shared.AsJson = False,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Show where the time goes: per step, per layer and per operator."""
    from potstill.report.measurements import profile_tables

    running = shared.running_options(backend, precision, device, threads)
    result = potstill.profile(model, images=images, baseline=baseline, out=out, batch_size=batch_size, **running)
    shared.show(result, as_json, profile_tables)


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
    data: Annotated[Path, Option(help="Class folders or a label table.", show_default=False)],
    baseline: Baseline = None,
    policy: Annotated[Path | None, Option(help="A YAML file of limits.")] = None,
    as_json: shared.AsJson = False,
    junit: Annotated[Path | None, Option(help="Write JUnit XML here.", callback=_discard, is_eager=True)] = None,
    markdown: Annotated[
        Path | None, Option(help="Write Markdown for a pull request here.", callback=_discard, is_eager=True)
    ] = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
    rooms: shared.Rooms = None,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    baseline_precision: Annotated[str | None, Option(help="The baseline's, where it should differ.")] = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Pass (exit 0), fail (1) or leave undecided (3) on accuracy and speed."""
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
    shared.show(result, as_json, gate_tables)
    raise Exit({"pass": 0, "fail": CheckFailed.exit_code, "undecided": CannotMeasure.exit_code}[result["verdict"]])
