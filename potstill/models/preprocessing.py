"""How a pretrained backbone wants its colours: their scale, offset and order, as its own library prepares them."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, resolve_model_data_config
from torch import nn

from potstill.errors import BadInput
from potstill.spec import InputSpec

# Black and white give the scale and offset. The others show the order, and that nothing else is done to colours.
_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (200, 50, 40), (30, 140, 230)])
_ORDERS: dict[Literal["rgb", "bgr"], list[int]] = {"rgb": [0, 1, 2], "bgr": [2, 1, 0]}

# By the start of `model_type`, for a folder that names no processor. Other families get ImageNet's statistics: the
# processors that transformers lends to DINOv2, Swin or ResNet have defaults that those were not trained with.
_FAMILY_PROCESSORS = {
    "vit": "ViTImageProcessor",
    "ijepa": "ViTImageProcessor",
    "siglip": "SiglipImageProcessor",
    "clip": "CLIPImageProcessor",
    "beit": "BeitImageProcessor",
    "mobilenet": "MobileNetV2ImageProcessor",
    "mobilevit": "MobileViTImageProcessor",
}


def timm_input(net: nn.Module, size: int) -> InputSpec:
    """What timm's own transform gives this model."""
    stated = resolve_model_data_config(net)
    return InputSpec(size=size, mean=stated["mean"], std=stated["std"])


def transformers_input(folder: Path, model_type: str, size: int) -> InputSpec:
    """What the image processor in `folder` gives. It is run to find out, since each has its own options."""
    contract = _measured(image_processor(folder, model_type), size)
    if contract is None:
        raise BadInput(
            f"The image processor of {folder} changes colours in a way that potstill cannot put into a model. It "
            "supports scaling, shifting and reversing the channels. Use another backbone."
        )
    return contract


def matching_processor(contract: InputSpec) -> Any:
    """An image processor of transformers that stretches a photo and prepares its colours as `contract` says."""
    import transformers

    options = {"size": {"height": contract.size, "width": contract.size}, "resample": Image.Resampling.BILINEAR}
    if contract.channels == "rgb":
        return transformers.ViTImageProcessor(image_mean=contract.mean, image_std=contract.std, **options)
    processor = transformers.MobileViTImageProcessor(do_center_crop=False, **options)
    if not _gives(contract, _outputs(processor)):
        raise BadInput("transformers has no image processor that resizes and normalises a photo as this model needs")
    return processor


def image_processor(folder: Path, model_type: str) -> Any:
    """The one that `folder` names, or else the usual one of its family."""
    import transformers
    from transformers.models.auto.image_processing_auto import get_image_processor_config

    if stated := get_image_processor_config(folder):
        with suppress(ValueError):  # The library does not know the processor, or it is code from the hub.
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    for family, name in _FAMILY_PROCESSORS.items():
        if model_type.startswith(family):
            return getattr(transformers, name).from_dict(stated)
    # RADIO normalises its input itself.
    usual = {
        "do_normalize": model_type != "radio",
        "image_mean": IMAGENET_DEFAULT_MEAN,
        "image_std": IMAGENET_DEFAULT_STD,
    }
    colours = {key: stated[key] for key in (*usual, "do_rescale", "rescale_factor") if key in stated}
    return transformers.ViTImageProcessor(**usual | colours)


def _measured(processor: Any, size: int) -> InputSpec | None:
    """None if no `InputSpec` describes what the processor does."""
    outputs = _outputs(processor)
    black, white = outputs[:2]
    if not (np.isfinite(outputs).all() and (white > black).all()):
        return None
    std = 1 / (white - black)
    mean = 0 - black * std
    # The stated numbers have all their digits, and the measured ones only those of FP32.
    mean = _stated_or_measured(getattr(processor, "image_mean", None), mean)
    std = _stated_or_measured(getattr(processor, "image_std", None), std)
    contracts = (InputSpec(size=size, mean=mean, std=std, channels=order) for order in _ORDERS)
    return next((contract for contract in contracts if _gives(contract, outputs)), None)


def _stated_or_measured(stated: Any, measured: np.ndarray) -> Any:
    if np.shape(stated) == measured.shape and np.allclose(stated, measured, rtol=1e-5, atol=0):
        return stated
    return [float(f"{value:.6g}") for value in measured]


def _outputs(processor: Any) -> np.ndarray:
    """For an image of each of the colours, the three values at the centre of the processor's result."""
    images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in _COLOURS.tolist()]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]
    return pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double().numpy()


def _gives(contract: InputSpec, outputs: np.ndarray) -> bool:
    colours = 255 * (outputs * contract.std + contract.mean)
    return np.allclose(colours, _COLOURS[:, _ORDERS[contract.channels]], atol=0.5)
