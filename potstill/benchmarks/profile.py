"""`potstill.profile`."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from potstill import machine
from potstill.benchmarks.breakdown import Event, profile_model, profile_steps
from potstill.benchmarks.flops import read_nodes
from potstill.benchmarks.peak import peak_flops
from potstill.benchmarks.results import ModelProfile, ProfileResult, describe_setup
from potstill.benchmarks.subject import Subject
from potstill.outputs import Output, PathLike
from potstill.progress import say
from potstill.runtime.opening import RuntimeOptions
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.timing import filled

_FILES_PROFILED = 128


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

    `images` is a folder of photos for the steps before the model. The folder `out` gets `profile.json`, and
    `trace.json` for Perfetto.
    """
    files = [Output(Path(out) / name, "profile") for name in ("profile.json", "trace.json")] if out else []
    for file in files:
        file.check()
    subjects = {"model": Subject.open(model)}
    if baseline:
        subjects["baseline"] = Subject.open(baseline)
    options = RuntimeOptions(backend, precision, device, threads)
    peak_of = cache(peak_flops)  # Two models with one setup are held against the same peak.
    profiles: dict[str, ModelProfile] = {}
    trace: list[Event] = []
    for number, (role, subject) in enumerate(subjects.items(), 1):
        profiles[role], events = _profile_subject(subject, options, images, batch_size, peak_of)
        title = {"ph": "M", "name": "process_name", "args": {"name": f"{role}: {subject.path}"}}
        trace += [event | {"pid": number} for event in (title, *events)]
    result = ProfileResult(baseline=profiles.get("baseline"), machine=machine.describe(), model=profiles["model"])
    if files:
        result_file, trace_file = files
        result_file.write_text(json.dumps(result, indent=1))
        trace_file.write_text(json.dumps({"traceEvents": trace}))
        say(f"Wrote profile.json and trace.json to {out}")
    return result


def _profile_subject(
    subject: Subject,
    options: RuntimeOptions,
    images: PathLike | None,
    batch_size: int | None,
    peak_of: Callable[[RuntimeConfig], float],
) -> tuple[ModelProfile, list[Event]]:
    setup = subject.setup(options)
    paths = subject.files(images)
    runner = subject.runner(setup, [] if batch_size is None else [batch_size])
    batch = filled(subject.pixels(), batch_size or subject.signature.fixed_batch or runner.batch_size)
    peak = peak_of(setup)
    pad = subject.spec is not None and subject.spec.input.pad
    white = subject.spec.input.white if subject.spec else None
    sample = paths[:: 1 + len(paths) // _FILES_PROFILED]
    steps, step_events = profile_steps(runner, batch, sample, pad, white)
    breakdown, kernel_events = profile_model(runner, batch, read_nodes(subject.graph(setup), subject.signature), peak)
    slowest = min(steps, key=lambda step: step["images_per_second"])
    result: ModelProfile = {
        "path": str(subject.path),
        "setup": describe_setup(setup),
        "steps": steps,
        "limiting_step": slowest["step"] if paths else None,
        **breakdown,
    }
    return result, step_events + kernel_events
