"""Looking inside an ONNX graph on real images: how large its values get, and which layers suffer from rounding."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from potstill.progress import progress
from potstill.runtime.backends.onnxruntime_cpu import cpu_session
from potstill.spec import EMBEDDING_NAMES, INPUT_NAME

Attempts = Iterator[tuple[onnx.ModelProto, set[str]]]
"""Versions of a model in a lower precision, each with the names of the nodes that it keeps in float."""
Rounding = Callable[[NodeProto, int, str], Sequence[NodeProto]]
"""Given a node, the position of one of its inputs and a new tensor's name: the nodes that round that input into it."""

_BATCH = 8
# About how far the log-odds of one room move with an element of the embedding.
_EMBEDDING_SLOPE = 20
_IMAGES_FOR_RANKING = 8
_KEPT_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """A deep copy."""
    return onnx.ModelProto.FromString(model.SerializeToString())


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    """The element type of each tensor, by name."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return types | {weight.name: weight.data_type for weight in graph.initializer}


def constant(name: str, value: np.ndarray) -> NodeProto:
    """A node that gives this value."""
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def replace_nodes(model: onnx.ModelProto, nodes: Sequence[NodeProto]) -> None:
    """Give the graph these nodes in place of its own."""
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def peaks(model: onnx.ModelProto, pixels: np.ndarray) -> dict[str, float]:
    """The largest magnitude in each float tensor, weights included."""
    probe, types = copy_of(model), tensor_types(model)
    tensors = [name for node in model.graph.node for name in node.output if types.get(name) == TensorProto.FLOAT]
    for name in tensors:
        probe.graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
        probe.graph.node.append(helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0))
        probe.graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []))
    session, wanted = cpu_session(probe.SerializeToString()), [f"{name}/peak" for name in tensors]
    runs = [session.run(wanted, {INPUT_NAME: pixels[at : at + _BATCH]}) for at in range(0, len(pixels), _BATCH)]
    weights = (weight for weight in model.graph.initializer if weight.data_type == TensorProto.FLOAT)
    of_weights = {weight.name: float(np.abs(numpy_helper.to_array(weight)).max(initial=0)) for weight in weights}
    return of_weights | dict(zip(tensors, np.max(runs, axis=0).tolist(), strict=True))


def fallback_schedule(
    model: onnx.ModelProto, parts: Mapping[str, Sequence[str]], rounding: Rounding, pixels: np.ndarray
) -> Iterator[set[str]]:
    """Sets of nodes to keep in float: none at first, then ever more of the parts that rounding harms most."""
    yield set()
    ranked = _rank_by_harm(model, parts, rounding, pixels[:_IMAGES_FOR_RANKING])
    for count in sorted({max(1, round(share * len(ranked))) for share in _KEPT_SHARES} - {len(ranked)}):
        yield {node for part in ranked[:count] for node in parts[part]}


def _rank_by_harm(
    model: onnx.ModelProto, parts: Mapping[str, Sequence[str]], rounding: Rounding, pixels: np.ndarray
) -> list[str]:
    """One graph gets a switch per part that rounds the part's inputs, so that each trial costs only a forward pass."""
    probe, nodes = copy_of(model), []
    switch_of = {node: f"switch/{part}" for part, names in parts.items() for node in names}
    for node in probe.graph.node:
        for at, name in enumerate(node.input if node.name in switch_of else ()):
            rounded = f"{node.name}/rounded_{at}"
            if steps := rounding(node, at, rounded):
                nodes += [*steps, helper.make_node("Where", [switch_of[node.name], rounded, name], [f"{rounded}/used"])]
                node.input[at] = f"{rounded}/used"
        nodes.append(node)
    replace_nodes(probe, nodes)
    probe.graph.input.extend(helper.make_tensor_value_info(f"switch/{part}", TensorProto.BOOL, []) for part in parts)
    session = cpu_session(probe.SerializeToString())

    names = [output.name for output in model.graph.output]

    def log_odds(rounded_part: str | None) -> list[np.ndarray]:
        switches = {f"switch/{part}": np.array(part == rounded_part) for part in parts}
        outputs = dict(zip(names, session.run(names, {INPUT_NAME: pixels, **switches}), strict=True))
        embedding = [_EMBEDDING_SLOPE * outputs.pop(name) for name in EMBEDDING_NAMES if name in outputs]
        scores = np.hstack(list(outputs.values())).clip(1e-6, 1 - 1e-6)
        return [np.log(scores / (1 - scores)), *embedding]

    exact, harm = log_odds(None), {}
    with progress("Finding sensitive layers", len(parts)) as advance:
        for part in parts:
            changes = [np.square(after - before).mean() for after, before in zip(log_odds(part), exact, strict=True)]
            harm[part] = np.nan_to_num(sum(changes), nan=np.inf)
            advance(1)
    return sorted(parts, key=lambda part: -harm[part])
