"""Rewriting the FP32 graph so that a CPU does less between its matrix products. The answers stay the same.

Only standard operators are used. The runtimes fuse further, but only where they find these plain forms.
"""

import numpy as np
import onnx
import onnx_ir as ir

from potstill.export.editing import Editor, made_by, observe, only_reader, operand, weight
from potstill.export.products import find_products

Shapes = dict[ir.Value, list[int]]
"""Each tensor's lengths, with -1 for those that grow with the batch."""

_ON_EACH_TOKEN = ("MatMul", "Add", "Mul", "Gelu", "Relu", "Sigmoid", "LayerNormalization")


def simplified(model: onnx.ModelProto, image: np.ndarray) -> onnx.ModelProto:
    """A model that gives the same answers with less work. `image` is any one of the model's size."""
    editor = Editor(model)
    shapes, zeros = _look_at_tensors(editor, image)
    _fix_shapes(editor, shapes)
    _plain_attention(editor, shapes, zeros)
    _skip_unread_tokens(editor, shapes)
    _fold_layer_scales(editor)
    return editor.finished()


def _look_at_tensors(editor: Editor, image: np.ndarray) -> tuple[Shapes, set[ir.Value]]:
    """The tensors' shapes, and the summands that are zero for every image, as a mask that hides nothing is."""
    from_pixels = set(editor.graph.inputs)
    wanted: dict[tuple[str, ir.Value], ir.Value] = {}
    for node in list(editor.graph):
        if node.op_type != "Shape" and from_pixels.intersection(node.inputs):
            from_pixels.update(node.outputs)
            tensors = [value for value in node.outputs if not isinstance(value.type, ir.SequenceType)]
            wanted |= {("shape", value): editor.add(node, "Shape", value) for value in tensors if value.uses()}
        if node.op_type == "Add":
            summands = (operand(node, 0), operand(node, 1))
            wanted |= {("value", value): value for value in summands if value.producer() and value not in from_pixels}
    seen = observe(editor, wanted, [np.stack([image] * count) for count in (1, 2)])
    shapes, zeros = {}, set()
    for (kind, value), (for_one, for_two) in seen.items():
        if kind == "value" and not (for_one.any() or for_two.any()):
            zeros.add(value)
        elif kind == "shape" and len(for_one) == len(for_two) and (for_one != for_two).sum() == 1 and for_one.all():
            shapes[value] = np.where(for_one == for_two, for_one, -1).tolist()
    return shapes, zeros


def _fix_shapes(editor: Editor, shapes: Shapes) -> None:
    """The exporter computes many shapes at run time, which hides from a runtime what it could fuse."""
    for node in editor.nodes("Reshape"):
        if node.outputs[0] in shapes:
            editor.set_input(node, 1, np.array(shapes[node.outputs[0]]))
            node.attributes.pop("allowzero", None)
    editor.tidy()


def _plain_attention(editor: Editor, shapes: Shapes, zeros: set[ir.Value]) -> None:
    """Leave softmax(scale × Q Kᵀ) V of what PyTorch writes for attention."""
    for softmax in editor.nodes("Softmax"):
        scores, weights = operand(softmax), softmax.outputs[0]
        if (masking := made_by(scores, "Add")) and operand(masking, 1) in zeros:
            if shapes.get(operand(masking)) != shapes.get(scores):
                continue
            editor.set_input(softmax, 0, scores := operand(masking))
        if not (product := made_by(scores, "MatMul")):
            continue
        # The guard is for rows that a mask hides whole, and no mask is left.
        for guard in weights.consumers():
            if guard.op_type == "Where" and made_by(operand(guard), "IsNaN") and guard.inputs[2] is weights:
                editor.replace(guard.outputs[0], weights)
        scale = 1.0
        for at in (0, 1):
            scaling = made_by(operand(product, at), "Mul")
            if scaling and (factor := weight(scaling, 1)) is not None and factor.ndim == 0:
                scale *= float(factor)
                editor.set_input(product, at, operand(scaling))
        if keys := _transposed_keys(editor, operand(product, 1), shapes):
            editor.set_input(product, 1, keys)
        if scale != 1:
            editor.set_input(product, 0, editor.add(product, "Mul", operand(product), np.float32(scale)))
    editor.tidy()


def _transposed_keys(editor: Editor, keys: ir.Value, shapes: Shapes) -> ir.Value | None:
    """One transposition, in place of joining batch and heads, transposing, and parting them again."""
    parting = made_by(keys, "Reshape")
    turning = made_by(operand(parting), "Transpose") if parting else None
    joining = made_by(operand(turning), "Reshape") if turning else None
    if not (turning and joining) or list(turning.attributes["perm"].as_ints()) != [0, 2, 1]:
        return None
    source, order = operand(joining), [0, 1, 3, 2]
    shape = shapes.get(source, [])
    if len(shape) != 4 or shapes.get(joining.outputs[0]) != [-1, *shape[2:]]:
        return None
    if shapes.get(keys) != [shape[axis] for axis in order]:
        return None
    if earlier := made_by(source, "Transpose"):
        source, order = operand(earlier), [earlier.attributes["perm"].as_ints()[axis] for axis in order]
    return editor.add(turning, "Transpose", source, perm=order)


def _skip_unread_tokens(editor: Editor, shapes: Shapes) -> None:
    """Where only the class token is read in the end, drop the others as soon as the last attention has seen them."""

    def works_on_each_token(node: ir.Node, tokens: list[int]) -> bool:
        if node.op_type not in _ON_EACH_TOKEN or node.attributes.get_int("axis", -1) != -1:
            return False
        if node.op_type == "MatMul":
            matrix = weight(node, 1)
            return matrix is not None and matrix.ndim == 2
        return all(
            shapes.get(value, [])[:-1] == tokens if value.const_value is None else len(value.const_value.shape) <= 1
            for value in filter(None, node.inputs)
        )

    for reading in editor.nodes("Gather"):
        token, shape = weight(reading, 1), shapes.get(operand(reading), [])
        if token is None or token.shape != () or token or len(shape) != 3 or reading.attributes.get_int("axis") != 1:
            continue
        narrowed = [reading]
        for node in reversed(editor.graph):
            readers = node.outputs[0].consumers()
            if readers and set(readers) <= set(narrowed) and works_on_each_token(node, shape[:2]):
                narrowed.append(node)
        for node in narrowed[1:]:
            for at, value in enumerate(node.inputs):
                if value and value.const_value is None and value.producer() not in narrowed:
                    editor.set_input(node, at, editor.add(node, "Gather", value, np.array([0]), axis=1))
    editor.tidy()


def _fold_layer_scales(editor: Editor) -> None:
    for product in find_products(editor):
        scaling = only_reader(product.output, "Mul")
        if not scaling or scaling.outputs[0].is_graph_output():
            continue
        scale = weight(scaling, 1 if scaling.inputs[0] is product.output else 0)
        if scale is not None and scale.shape == product.along_channels(product.bias).shape:
            product.scale_outputs(scale.ravel())
            editor.replace(scaling.outputs[0], product.output)
