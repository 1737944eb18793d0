"""What each kind of source is turned into."""

from dataclasses import dataclass

import numpy as np
import onnx

from potstill.export.drawn_images import draw_images
from potstill.predictions import Scores
from potstill.spec import ModelSpec

# An odd number, so that the last batch is smaller than the others.
_IMAGES_COMPARED = 17


@dataclass(frozen=True)
class Converted:
    """A classifier as an FP32 graph with potstill's input and outputs."""

    model: onnx.ModelProto
    spec: ModelSpec
    expected: Scores
    """The source's own probabilities for the `comparison_images`."""
    licence: str
    weights_sha256: dict[str, str]


def comparison_images(size: int) -> np.ndarray:
    """The images on which the graph must give the source's scores."""
    return draw_images(_IMAGES_COMPARED, size)
