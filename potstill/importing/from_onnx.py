"""Importing an ONNX file. This needs no PyTorch."""

from pathlib import Path

import numpy as np
from scipy.special import expit, softmax

from potstill.errors import BadInput, first_line
from potstill.importing.converted import Converted, comparison_images
from potstill.importing.description import Description, Stated
from potstill.importing.fixed_batch import with_any_batch
from potstill.importing.onnx_metadata import stated_by_onnx
from potstill.importing.onnx_source import Layout, OnnxSource
from potstill.importing.wrapping import wrapped
from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.spec import Head, InputSpec, ModelSpec
from potstill.store import file_sha256

_ROUNDING = 1e-4


def from_onnx(path: Path, given: Description) -> Converted:
    """The file's graph, with its normalisation in front and its softmax or sigmoid behind."""
    source = OnnxSource(path)
    origin = "not stated", {path.name: file_sha256(path)}
    if source.spec:
        if given.model_fields_set:
            raise BadInput(f"potstill wrote {path}, so it describes itself. Give no option but --out.")
        expected = OnnxCpuRunner(path, "fp32").run_all(comparison_images(source.spec.input.size))
        return Converted(source.model, source.spec, expected, *origin)

    stated = stated_by_onnx(path, source.model)
    layout = source.layout(given.size, stated.size)
    wanted = _input(layout, given, stated, path)
    outputs = source.run(comparison_images(layout.size), layout, wanted)
    output = source.choose_output(outputs, given.output, len(given.classes or stated.classes or ()))
    scores = outputs[output]
    if not np.isfinite(scores).all():
        raise BadInput(f"{path} gives NaN or infinity for ordinary images. Check --mean and --std, and the file.")

    in_range = bool(scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING)
    add_up = in_range and np.allclose(scores.sum(axis=1), 1, atol=10 * _ROUNDING)
    are_probabilities = add_up or (in_range and source.ends_in_sigmoid(output))
    if given.scores:
        are_probabilities = given.scores == "probabilities"
    if are_probabilities and not in_range:
        raise BadInput(f"{path} gives scores outside of 0 to 1, so they are not probabilities. Leave out --scores.")
    multi = not add_up if are_probabilities else stated.multi_label
    head = given.head_for(scores.shape[1], stated, str(path), multi=multi or bool(given.multi_label))
    say(f"  The output {output!r} holds {'probabilities' if are_probabilities else 'logits'}.")

    spec = ModelSpec(input=wanted, heads=(head,))
    try:
        model = wrapped(source, layout, output, spec, scores.shape[1], are_probabilities)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A file may hold any operator, and the libraries' errors share no base class.
        raise BadInput(
            f"{path} cannot be converted ({first_line(error)}). Export it again, with opset 18 or later."
        ) from error
    expected = {head.name: _probabilities(scores, head, are_probabilities)}
    return Converted(with_any_batch(model, layout, expected, path), spec, expected, *origin)


def _input(layout: Layout, given: Description, stated: Stated, path: Path) -> InputSpec:
    if layout.is_uint8:
        if given.mean or given.std or layout.channels == 1:
            what = "Export it for three channels" if layout.channels == 1 else "Leave out --mean and --std"
            raise BadInput(f"{path} takes uint8 pixels, which potstill hands over unchanged. {what}.")
        stated = stated.model_copy(update={"mean": (0, 0, 0), "std": (1 / 255,) * 3})
    wanted = given.input_for(layout.size, stated, str(path))
    if layout.channels == 1 and (len(set(wanted.mean)) > 1 or len(set(wanted.std)) > 1):
        raise BadInput(f"{path} takes grey images. Give one number for --mean, and one for --std.")
    return wanted


def _probabilities(scores: np.ndarray, head: Head, are_probabilities: bool) -> np.ndarray:
    if len(head.classes) > scores.shape[1]:
        second = scores if are_probabilities else expit(scores)
        return np.hstack([1 - second, second])
    if are_probabilities:
        return scores
    return expit(scores) if head.multi else softmax(scores, axis=1)
