"""Freeing a graph from the batch size that it was exported with.

An exporter writes that size into shapes and constants. Those are found by following the batch through the graph: each
tensor has it along one axis, which it may share with others, as in (tokens × batch, width).
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from potstill.errors import BadInput
from potstill.export.editing import Editor, observe, operand, weight
from potstill.importing.converted import comparison_images
from potstill.importing.onnx_source import Layout
from potstill.predictions import Scores
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.timing import filled

_TOLERANCE = 1e-3
_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2")

Shapes = dict[ir.Value, list[int]]


@dataclass(frozen=True)
class _Place:
    """Where a tensor has its batch."""

    axis: int = 0
    outer: int = 1
    """How many times the axis runs through the batch."""


def with_any_batch(model: onnx.ModelProto, layout: Layout, expected: Scores, path: Path) -> onnx.ModelProto:
    """The model, rewritten if it does not give the `expected` scores in batches of any size."""
    pixels, batch = comparison_images(layout.size), layout.fixed_batch or 1
    # A file may call its batch open and still fix it inside. With a fixed one, this trial would log errors.
    if not layout.fixed_batch and _gives(model, pixels, expected):
        return model
    # A graph may do with its batch what is not foreseen here, and the libraries' errors share no base class.
    with suppress(Exception):
        freed = _freed(model, filled(pixels, batch))
        if _gives(freed, pixels, expected):
            return freed
    if layout.fixed_batch and _gives(model, pixels, expected):
        return model
    raise BadInput(
        f"{path} gives its answers only for batches of {batch}, and potstill cannot rewrite it for others. Export it "
        "in evaluation mode and with an open batch size: in PyTorch, with `dynamic_shapes` or `dynamic_axes`."
    )


def _gives(model: onnx.ModelProto, pixels: np.ndarray, expected: Scores) -> bool:
    try:
        runner = OnnxCpuRunner(model.SerializeToString(), "fp32")
        scores = runner.run_all(pixels)
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return all(
        scores[name].shape == values.shape and np.allclose(scores[name], values, rtol=0, atol=_TOLERANCE)
        for name, values in expected.items()
    )


def _freed(model: onnx.ModelProto, images: np.ndarray) -> onnx.ModelProto:
    editor, batch = Editor(model), len(images)
    shapes, pixels = _shapes(editor, images), editor.graph.inputs[0]
    places = {pixels: _Place()}
    for node in list(editor.graph):
        data = next((value for value in node.inputs if value in places), None)
        if data is None or node.op_type == "Shape":
            continue
        for result in filter(shapes.__contains__, node.outputs):
            places[result] = _place_after(node, places[data], shapes[data], shapes[result], batch)
        if place := places.get(node.outputs[0]):
            _open_batch(editor, node, place.axis, shapes[node.outputs[0]], batch)
    return editor.finished()


def _shapes(editor: Editor, images: np.ndarray) -> Shapes:
    """The shape of each tensor that is read, for this batch."""
    wanted = {
        value: editor.add(node, "Shape", value)
        for node in list(editor.graph)
        for value in node.outputs
        if value.uses() or value.is_graph_output()
    }
    shapes = {value: seen[0].tolist() for value, seen in observe(editor, wanted, [images]).items()}
    return shapes | {editor.graph.inputs[0]: list(images.shape)}


def _place_after(node: ir.Node, place: _Place, before: list[int], after: list[int], batch: int) -> _Place:
    if node.op_type in ("Reshape", "Flatten"):
        return _place_at(math.prod(before[: place.axis]) * place.outer, after, batch)
    axis, axes = place.axis, weight(node, 1)
    if node.op_type == "Transpose":
        axis = list(node.attributes["perm"].as_ints()).index(axis)
    elif node.op_type == "Unsqueeze" and axes is not None:
        axis = [at for at in range(len(after)) if at not in axes % len(after)][axis]
    elif node.op_type == "Gather":
        axis += (len(after) - len(before)) * (node.attributes.get_int("axis", 0) % len(before) < axis)
    elif node.op_type in ("Squeeze", *_REDUCTIONS) and len(after) < len(before):
        axis -= 0 if axes is None else int((axes % len(before) < axis).sum())
    else:
        axis += len(after) - len(before)
    return _Place(axis, place.outer)


def _place_at(outer: int, shape: list[int], batch: int) -> _Place:
    """Where the batch lies in this shape, if the elements run through it `outer` times.

    A batch of one that falls between two axes may belong to either. It then goes with the later one, as in
    (tokens, batch × heads, width), unless that is the last, as in (tokens × batch, width).
    """
    starts = [math.prod(shape[:axis]) for axis in range(len(shape))]
    fitting = [axis for axis, start in enumerate(starts) if start <= outer and outer * batch <= start * shape[axis]]
    own_axis = [axis for axis in fitting if shape[axis] == batch]
    axis = own_axis[0] if own_axis else max(axis for axis in fitting if axis < len(shape) - 1 or len(fitting) == 1)
    return _Place(axis, outer // starts[axis])


def _open_batch(editor: Editor, node: ir.Node, axis: int, shape: list[int], batch: int) -> None:
    """Rewrite what holds the node's result to one length along this axis."""
    if node.op_type == "Squeeze" and weight(node, 1) is None:
        node.op_type = "Reshape"
    if node.op_type in ("Reshape", "Expand"):
        any_length = -1 if node.op_type == "Reshape" else 1
        editor.set_input(node, 1, np.array([*shape[:axis], any_length, *shape[axis + 1 :]]))
        node.attributes.pop("allowzero", None)
    elif node.op_type in ("Concat", "Add", "Sub", "Mul", "Div", "Where"):
        for at in range(len(node.inputs)):
            values = weight(node, at)
            if values is None or values.ndim != len(shape) or values.shape[axis] != batch:
                continue
            editor.set_input(node, at, values.take([0], axis))
            if node.op_type == "Concat":  # As for a class token. The other operators broadcast by themselves.
                count = editor.add(node, "Shape", editor.graph.inputs[0], end=1)
                repeats = editor.add(node, "Concat", count, np.ones(len(shape) - axis - 1, np.int64), axis=0)
                editor.set_input(node, at, editor.add(node, "Expand", operand(node, at), repeats))
