"""From the PyTorch student to the FP32 ONNX file that every other file is made from."""

import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from potstill.errors import CannotMeasure, first_line
from potstill.export.naming import OPSET, name_after_layers
from potstill.export.resizing import fold_resized_weights
from potstill.host import quiet_loggers
from potstill.models.classifier import InferenceModel
from potstill.models.folding import fold_branches
from potstill.spec import INPUT_NAME, METADATA_KEY, ModelSpec

TRACING_VERSION = 2
"""Part of the store key. Raise it when the same student would be exported differently."""


def export_fp32(module: InferenceModel, spec: ModelSpec, path: Path) -> None:
    """Write the ONNX file, for any batch size and with `spec` inside. Raises `CannotMeasure` if PyTorch cannot."""
    folded = fold_branches(module, spec.input.size)
    try:
        model = _traced(folded, spec.input.size)
    except CannotMeasure:
        # Fused attention is traced with one memory layout and exported with another, which breaks a later `view`, as
        # in transformers' Swin. Plain attention has no such trouble, but is second choice since its graph is longer.
        with sdpa_kernel(SDPBackend.MATH):
            model = _traced(folded, spec.input.size)
    assert model.graph.inputs[0].shape is not None
    if isinstance(model.graph.inputs[0].shape[0], int):
        raise CannotMeasure("This student's code fixes the batch size when it is exported. Choose another backbone.")
    fold_resized_weights(model)
    name_after_layers(model.graph)
    for output, name in zip(model.graph.outputs, spec.outputs, strict=True):
        output.name = name
    model.metadata_props[METADATA_KEY] = spec.model_dump_json()
    ir.save(model, path)


def _traced(module: torch.nn.Module, size: int) -> ir.Model:
    # An example batch of one would be taken for a constant.
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    try:
        with quiet_loggers("torch.onnx", "onnxscript", "onnx_ir"), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT_NAME],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise CannotMeasure(
            f"PyTorch cannot export this student to ONNX ({cause}). Choose another backbone."
        ) from error
    assert program is not None
    return program.model
