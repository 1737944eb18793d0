"""timm and transformers vision models behind one interface: pixels from 0 to 255 in, one vector per image out."""

import inspect
import json
from pathlib import Path
from typing import Any, override

import timm
import torch
from torch import Tensor, nn

from potstill.errors import BadInput, first_line
from potstill.host import quiet_transformers
from potstill.models.preprocessing import timm_input, transformers_input
from potstill.spec import Architecture, InputSpec

# A config.json may name a repository on the hub as its attention or its experts, whose code transformers would run.
_INSTALLED_CODE = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}

# A pretrained transformer forgets what it knows at the rate that suits a small convolutional network.
_TRANSFORMER_RATE, _CONVOLUTIONAL_RATE = 2e-5, 3e-4


BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_timm(folder: Path) -> bool:
    """Whether a model's folder is timm's, and not transformers'."""
    return "architecture" in json.loads((folder / "config.json").read_text())


def to_images(pixels: Tensor) -> Tensor:
    """uint8 (batch, height, width, 3) as the floats (batch, 3, height, width) that a backbone takes."""
    # TensorRT needs the cast to come before the transpose.
    return pixels.float().permute(0, 3, 1, 2)


def has_attention(model: nn.Module) -> bool:
    """Whether any layer is an attention layer, going by the names of their classes."""
    return any("Attention" in type(module).__name__ for module in model.modules())


class Backbone(nn.Module):
    """A network `net` with its normalisation. This class fits timm's models, and subclasses fit others."""

    mean: Tensor
    scale: Tensor
    net: Any

    def __init__(self, net: nn.Module, contract: InputSpec, class_names: list[str], pooling: str) -> None:
        super().__init__()
        self.net, self.pooling = net, pooling
        self.input = contract
        self.class_names = class_names
        """What the outputs stand for, if the model's own classifier was kept."""
        self.register_buffer("mean", 255 * torch.tensor(contract.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(contract.std).view(1, 3, 1, 1)), persistent=False)
        self.eval()
        with torch.no_grad():
            self.width = self(torch.zeros(1, 3, contract.size, contract.size)).shape[1]

    @property
    def usual_learning_rate(self) -> float:
        """The learning rate for tuning its own weights, where the recipe gives none."""
        return _TRANSFORMER_RATE if has_attention(self.net) else _CONVOLUTIONAL_RATE

    def save_memory(self) -> None:
        """Have it compute activations again in the backward pass, instead of keeping them."""
        try:
            self._turn_on_checkpointing()
        except (AttributeError, AssertionError, ValueError) as error:
            raise BadInput(
                f"{type(self.net).__name__} cannot recompute activations. Turn off `checkpointing`."
            ) from error

    def keep_linear_layers_in(self, dtype: torch.dtype) -> None:
        """For passes without gradients, in which autocast would convert these weights again for every batch."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)

    def _turn_on_checkpointing(self) -> None:
        self.net.set_grad_checkpointing()

    def forward(self, pixels: Tensor) -> Tensor:
        """From RGB images with values up to 255, features shaped (images, width)."""
        return self.embed(self.normalise(pixels))

    def normalise(self, pixels: Tensor) -> Tensor:
        """The images as the network was trained to get them."""
        if self.input.channels == "bgr":
            pixels = pixels.flip(1)
        return (pixels - self.mean) * self.scale

    def embed(self, normalised: Tensor) -> Tensor:
        """Run the network, and pool its output."""
        if self.pooling == "mean" and hasattr(self.net, "num_prefix_tokens"):
            return self.net.forward_features(normalised)[:, self.net.num_prefix_tokens :].mean(dim=1)
        return self.net(normalised)


class TransformersBackbone(Backbone):
    """A model of transformers, whose families each name their pooled output otherwise."""

    _first_patch: int | None = None

    def _turn_on_checkpointing(self) -> None:
        # Later releases of transformers use the first name.
        getattr(self.net, "activation_checkpointing_enable", self.net.gradient_checkpointing_enable)()

    @override
    def embed(self, normalised: Tensor) -> Tensor:
        resizable = "interpolate_pos_encoding" in inspect.signature(self.net.forward).parameters
        resized = resizable and self.input.size != getattr(self.net.config, "image_size", None)
        output = self.net(pixel_values=normalised, **({"interpolate_pos_encoding": True} if resized else {}))
        if self.class_names:
            return output.logits
        if self.pooling == "mean" and output.last_hidden_state.ndim == 3:
            return self._mean_patch(output.last_hidden_state)
        if self.net.config.model_type.startswith("dinov2"):
            tokens = output.last_hidden_state
            return torch.cat([tokens[:, 0], self._mean_patch(tokens)], dim=1)
        for name in ("pooler_output", "summary"):
            if getattr(output, name, None) is not None:
                return getattr(output, name).flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        has_class_token = getattr(getattr(self.net, "embeddings", None), "cls_token", None) is not None
        return states[:, 0] if has_class_token else states.mean(dim=1)

    def _mean_patch(self, tokens: Tensor) -> Tensor:
        """The mean without the class and register tokens."""
        # Those are counted once, in the constructor's pass, since a training step may have fewer patches.
        if self._first_patch is None:
            self._first_patch = tokens.shape[1] - (self.input.size // self.net.config.patch_size) ** 2
        return tokens[:, self._first_patch :].mean(dim=1)


def lacks_batch_statistics(module: nn.Module) -> bool:
    """Whether it has a batch-norm layer that has never seen data."""
    layers = [layer for layer in module.modules() if isinstance(layer, BATCH_NORMS)]
    return any(layer.running_mean is not None and not layer.running_mean.any() for layer in layers)


def build_backbone(
    folder: Path,
    architecture: Architecture,
    *,
    trained_on: InputSpec | None = None,
    keep_classifier: bool = False,
) -> Backbone:
    """The pretrained model in `folder`, with the preprocessing that its own library gives it.

    With `trained_on`, it is the backbone of a finished model: it has that preprocessing, and no weights are read.
    """
    build = _build_timm if is_timm(folder) else _build_transformers
    try:
        return build(folder, architecture, trained_on, keep_classifier)
    except BadInput:
        raise
    except Exception as error:  # Each architecture has its own way to refuse a size or a file.
        size = f"{architecture.size} px" if architecture.size else "its own size"
        raise BadInput(
            f"{folder} does not work as a vision backbone at {size} "
            f"({type(error).__name__}: {first_line(error)}). Try another `size`, or another model."
        ) from error


def load_transformers_model(model_class: Any, folder: Path | None, **options: Any) -> Any:
    """`from_pretrained` in FP32, with safetensors weights and installed code only.

    By default transformers swaps layers for kernels from the hub, on loading and in each `train()` or `eval()`. Its
    switch `USE_HUB_KERNELS` is left alone, since it would break the models of a program that imports potstill.
    """
    return model_class.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, use_kernels=False, **_INSTALLED_CODE, **options
    )


def _check_blocks(folder: Path, blocks: int, available: int) -> None:
    if blocks > available:
        raise BadInput(f"{folder} has {available} transformer blocks, so `blocks: {blocks}` cannot be met. Lower it.")


def _build_timm(
    folder: Path, architecture: Architecture, trained_on: InputSpec | None, keep_classifier: bool
) -> Backbone:
    config, blocks = json.loads((folder / "config.json").read_text()), architecture.blocks
    preprocessing = config.get("pretrained_cfg", config)
    size = architecture.size or preprocessing["input_size"][-1]
    options = {"img_size": size} if preprocessing.get("fixed_input_size") else {}
    options |= {} if keep_classifier else {"num_classes": 0}
    net = timm.create_model(f"local-dir:{folder}", pretrained=trained_on is None, **options)
    if blocks:
        _check_blocks(folder, blocks, len(net.blocks) if hasattr(net, "patch_embed") else 0)
        net.blocks = net.blocks[:blocks]
    names = config.get("label_names", []) if keep_classifier else []
    names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    return Backbone(net, trained_on or timm_input(net, size), names, architecture.pooling)


@quiet_transformers()
def _build_transformers(
    folder: Path, architecture: Architecture, trained_on: InputSpec | None, keep_classifier: bool
) -> Backbone:
    import transformers

    blocks, pooling = architecture.blocks, architecture.pooling
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vision = getattr(config, "vision_config", config)
    if any(getattr(part, "quantization_config", None) for part in (config, vision)):
        raise BadInput(
            f"{folder} holds quantised weights, for which transformers may download and run code. "
            "Use the model that they were made from."
        )
    if blocks:
        _check_blocks(folder, blocks, getattr(vision, "num_hidden_layers", 0))
        vision.num_hidden_layers = blocks
    if pooling == "mean":
        vision.vision_use_head = False  # SigLIP's attention pooling would run for nothing.
    auto = transformers.AutoModelForImageClassification if keep_classifier else transformers.AutoModel
    chosen = config if keep_classifier else vision
    if trained_on is None:
        net, loaded = load_transformers_model(auto, folder, config=chosen, output_loading_info=True)
        if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith("pooler.")):
            raise BadInput(
                f"{folder} has no weights for {missing[0]} and {len(missing) - 1} more. Save the model whole."
            )
    else:
        net = auto.from_config(chosen, dtype=torch.float32, **_INSTALLED_CODE)
    if hasattr(getattr(net, "pooler", None), "dense"):
        net.pooler = None  # ViT's dense pooler is absent from classifier checkpoints, so it would be random.
    size = architecture.size or getattr(vision, "image_size", 224)
    if vision.model_type == "dinov2" and not keep_classifier:
        _resize_positions_once(net.embeddings, size, vision.patch_size)
    net.register_load_state_dict_pre_hook(_use_current_names)
    names = [config.id2label[index] for index in range(config.num_labels)] if keep_classifier else []
    return TransformersBackbone(net, trained_on or transformers_input(folder, vision.model_type, size), names, pooling)


def _use_current_names(net: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Convert stored weights whose layers transformers has since renamed or split, as it converts its own files."""
    names = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    earlier = {name: state.pop(prefix + name) for name in names - net.state_dict().keys()}
    if not earlier:
        return
    with quiet_transformers():
        options = {"config": net.config, "state_dict": earlier, "output_loading_info": True}
        converted, loaded = load_transformers_model(type(net), None, **options)
    for name, weight in converted.state_dict().items():
        if name not in loaded["missing_keys"]:
            state[prefix + name] = weight
    # Left for PyTorch to refuse.
    state |= {prefix + name: torch.empty(0) for name in loaded["unexpected_keys"]}


def _resize_positions_once(embeddings: Any, size: int, patch: int) -> None:
    """DINOv2 would otherwise interpolate its position table in every step, and inside the exported graph."""
    tokens = torch.zeros(1, 1 + (size // patch) ** 2, embeddings.position_embeddings.shape[-1])
    embeddings.position_embeddings = nn.Parameter(embeddings.interpolate_pos_encoding(tokens, size, size).detach())
