"""`potstill.profile`."""

import json
from collections.abc import Sequence
from pathlib import Path

from potstill import machine
from potstill.benchmarks.breakdown import Event, breakdown, step_times, trace_events
from potstill.benchmarks.ceilings import measure_peaks
from potstill.benchmarks.comparison import Rounds, changes
from potstill.benchmarks.flops import read_nodes
from potstill.benchmarks.memory import memory_bandwidth
from potstill.benchmarks.results import Comparison, ModelProfile, Peak, ProfileResult, describe_setup
from potstill.benchmarks.rounds import Side, measure
from potstill.benchmarks.subject import Subject
from potstill.outputs import Output, PathLike
from potstill.progress import say
from potstill.runtime.opening import RuntimeOptions
from potstill.runtime.timing import filled

_FILES_PROFILED = 120
_OUTPUTS = ("profile.json", "trace.json", "profile.html")


def profile(
    model: PathLike,
    *,
    images: PathLike | None = None,
    baseline: PathLike | None = None,
    out: PathLike | None = None,
    batch_size: int | None = None,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> ProfileResult:
    """Time each pipeline step, layer and kernel of a model folder or ONNX file, and of a baseline if one is given.

    With a baseline, the two take turns, and the result says what changed. `images` is a folder of photos for the steps
    before the model. The folder `out` gets `profile.json`, `profile.html`, and `trace.json` for Perfetto.
    """
    files = [Output(Path(out) / name, "profile") for name in _OUTPUTS] if out else []
    for file in files:
        file.check()
    subjects = [Subject.open(model), *([Subject.open(baseline)] if baseline else [])]
    sides = open_sides(subjects, RuntimeOptions(backend, precision, device, threads), images, batch_size)
    measure(sides)
    peaks = measure_peaks(sides)
    bandwidth = memory_bandwidth(sides[0].runner.setup)
    profiles = [
        _profile_of(subject, side, of_side, bandwidth)
        for subject, side, of_side in zip(subjects, sides, peaks, strict=True)
    ]
    result = ProfileResult(
        baseline=profiles[1] if baseline else None,
        comparison=compare(*sides) if baseline else None,
        machine=machine.describe(),
        model=profiles[0],
    )
    if files:
        from potstill.report.profile_page import profile_page  # Matplotlib is slow to import.

        trace = {"traceEvents": _trace(subjects, sides)}
        texts = (json.dumps(result, indent=1), json.dumps(trace), profile_page(result))
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        say(f"Wrote {', '.join(_OUTPUTS)} to {out}")
    return result


def compare(model: Side, baseline: Side) -> Comparison:
    """What changed between two sides that were measured together."""
    # Two files can fix different batch sizes.
    scale = len(model.batch) / len(baseline.batch)

    def scaled(rounds: Rounds) -> Rounds:
        return [{name: scale * ms for name, ms in measured.items()} for measured in rounds]

    calls = [[{"one call": ms} for ms in side.call_ms] for side in (model, baseline)]
    layers = [[trace.layer_ms() for trace in side.traces] for side in (model, baseline)]
    operators = [[trace.operator_ms() for trace in side.traces] for side in (model, baseline)]
    shared_layers = {node.layer for node in model.nodes} & {node.layer for node in baseline.nodes}
    shared_operators = {node.operator for node in model.nodes} & {node.operator for node in baseline.nodes}
    return {
        "rounds": len(model.traces),
        "call": changes(calls[0], scaled(calls[1]))[0],
        "steps": changes(model.step_ms, baseline.step_ms),
        "layers": changes(layers[0], scaled(layers[1]), shared_layers),
        "operators": changes(operators[0], scaled(operators[1]), shared_operators),
    }


def open_sides(
    subjects: Sequence[Subject], options: RuntimeOptions, images: PathLike | None, batch_size: int | None
) -> list[Side]:
    """Open each model for timing. All run at one batch size, unless their files fix different ones."""
    sides: list[Side] = []
    any_fixed = next((size for subject in subjects if (size := subject.signature.fixed_batch)), None)
    for subject in subjects:
        setup = subject.setup(options)
        paths = subject.files(images)
        size = (subject.signature.fixed_batch or any_fixed) if batch_size is None else batch_size
        runner = subject.runner(setup, [] if size is None else [size])
        batch = filled(subject.pixels(), size or (len(sides[0].batch) if sides else runner.batch_size))
        nodes = read_nodes(subject.graph(setup), subject.signature, setup)
        sides.append(Side(runner, batch, nodes, subject.spec, paths[:: 1 + len(paths) // _FILES_PROFILED]))
    return sides


def _profile_of(subject: Subject, side: Side, peaks: dict[str, Peak], bandwidth: float) -> ModelProfile:
    steps = step_times(side)
    slowest = min(steps, key=lambda step: step["images_per_second"])
    return {
        "path": subject.name,
        "setup": describe_setup(side.runner.setup),
        "steps": steps,
        "limiting_step": slowest["step"] if side.paths else None,
        **breakdown(side, peaks, bandwidth),
    }


def _trace(subjects: Sequence[Subject], sides: Sequence[Side]) -> list[Event]:
    events: list[Event] = []
    for number, (role, subject, side) in enumerate(zip(("model", "baseline"), subjects, sides, strict=False), 1):
        title = {"ph": "M", "name": "process_name", "args": {"name": f"{role}: {subject.name}"}}
        events += [event | {"pid": number} for event in (title, *trace_events(side))]
    return events
