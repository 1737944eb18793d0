"""Evening out a tensor's channels before it is rounded, and making up for that in the weights that read it.

All channels of a tensor share one 8-bit grid, so a few wide ones leave the others only a handful of steps. This is the
idea of SmoothQuant and of cross-layer equalisation. It changes no answer in float.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from potstill.export.calibration import TINY, Channels
from potstill.export.editing import Editor, made_by, only_reader, operand, weight
from potstill.export.products import Product, weight_steps

# From leaving the channels as they are to making them equally wide.
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
# A channel that the calibration images hardly stirred may be wide on other photos.
_NARROWEST = 1 / 32
# The share of a layer's signal, in power, that a multiplication of its own must save from noise.
_WORTH_A_NODE = 1e-3


def equalise(
    editor: Editor,
    readers: Sequence[Product],
    channels: Channels,
    makers: Mapping[ir.Value, Product],
    may_add_node: bool,
) -> Channels:
    """Even out the tensor that these layers read. Returns the channels of what they read afterwards.

    `makers` has each layer with weights by its output. The scale is folded into what makes the tensor where that
    is possible, and otherwise takes a node of its own.
    """
    value = readers[0].input
    is_private = len(value.consumers()) == len(readers) and not value.is_graph_output()
    norm = made_by(value, "LayerNormalization") if is_private and not readers[0].is_convolution else None
    gain, offset = (weight(norm, 1), weight(norm, 2)) if norm else (None, None)
    if norm and gain is not None and offset is not None and gain.ndim == 1:
        shift = (channels.low.mean(axis=0) + channels.high.mean(axis=0)) / 2
        scale = _best_scale(readers, channels.after(shift, 1))[0]
        editor.set_input(norm, 1, gain / scale)
        editor.set_input(norm, 2, (offset - shift) / scale)
    else:
        shift = np.zeros_like(channels.mean)
        scale, saved = _best_scale(readers, channels)
        relu = made_by(value, "Relu")
        maker = makers.get(operand(relu) if relu and only_reader(operand(relu), "Relu") else value)
        if is_private and maker and maker.is_convolution == readers[0].is_convolution:
            maker.scale_outputs(1 / scale)
        elif may_add_node and saved > _WORTH_A_NODE:
            evened = editor.add(readers[0].node, "Mul", value, readers[0].along_channels(1 / scale))
            for reader in readers:
                editor.set_input(reader.node, 0, evened)
        else:
            return channels
    for reader in readers:
        reader.undo_on_inputs(shift, scale)
    return channels.after(shift, scale)


def _best_scale(readers: Sequence[Product], channels: Channels) -> tuple[np.ndarray, float]:
    """What to divide each channel by, and how much noise that saves. Narrower inputs mean wider weights."""
    reach = np.maximum(channels.high.max(axis=0), -channels.low.min(axis=0))
    reach = (reach / max(reach.max(), TINY)).clip(_NARROWEST)
    noises = [sum(_noise(reader, channels, reach**strength) for reader in readers) for strength in _STRENGTHS]
    return reach ** _STRENGTHS[np.argmin(noises)], noises[0] - min(noises)


def _noise(product: Product, channels: Channels, scale: np.ndarray) -> float:
    """The power that rounding inputs and weights adds to the layer's output, as a share of the output's own."""
    scaled = channels.after(0, scale)
    weights, variance = product.weights * product.by_input(scale), product.by_input(scaled.variance)
    power = np.square(weights).sum(axis=(1, 3), keepdims=True)
    from_inputs = scaled.grid()[0] ** 2 * power.sum()
    from_weights = weights.shape[3] * (np.square(weight_steps(weights)).sum(axis=1, keepdims=True) * variance).sum()
    # Rounding to a step has a variance of a twelfth of its square.
    return float((from_inputs + from_weights) / 12 / ((power * variance).sum() + TINY))
