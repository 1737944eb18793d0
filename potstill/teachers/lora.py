"""LoRA on the query and value projections, for timm and transformers attention alike."""

import torch
from torch import Tensor, nn

from potstill.errors import BadInput
from potstill.models.backbones import Backbone

_PROJECTION_NAMES = (("q_proj", "v_proj"), ("query", "value"))


class _SplitProjection(nn.Module):
    """Stands in for timm's fused `qkv`, so that an adapter can leave the keys alone."""

    def __init__(self, fused: nn.Linear) -> None:
        super().__init__()
        self.fused = [fused]  # In a list, which hides it from the module tree.
        self.in_features = fused.in_features
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(fused.in_features, fused.out_features // 3, fused.bias is not None) for _ in range(3)
        )
        for index, part in enumerate((self.q_proj, self.k_proj, self.v_proj)):
            part.load_state_dict({name: values.chunk(3)[index] for name, values in fused.state_dict().items()})

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.q_proj(tokens), self.k_proj(tokens), self.v_proj(tokens)], dim=-1)

    def fuse(self) -> nn.Linear:
        self.fused[0].weight.data = torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]).detach()
        return self.fused[0]


def add_adapters(name: str, backbone: Backbone, rank: int, blocks: int | None) -> None:
    """Freeze the backbone and add adapters to its last blocks. Refuses adapters that could not learn."""
    from peft import LoraConfig, inject_adapter_in_model

    net = backbone.net
    for module in list(net.modules()):
        if isinstance(getattr(module, "qkv", None), nn.Linear) and module.qkv.out_features % 3 == 0:
            module.qkv = _SplitProjection(module.qkv)
            if hasattr(module, "qkv_bias_separate"):
                module.qkv_bias_separate = True  # EVA otherwise reads the weight directly.
    pairs = [
        [f"{path}.{projection}" for projection in projections]
        for path, module in net.named_modules()
        for projections in _PROJECTION_NAMES
        if all(isinstance(getattr(module, projection, None), nn.Linear) for projection in projections)
    ]
    if not pairs:
        raise BadInput(f"Teacher {name!r} has no query and value projections for LoRA. Set its `mode` to frozen.")
    targets = [path for pair in pairs[-(blocks or len(pairs)) :] for path in pair]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), net)
    _require_gradients(name, backbone)


def merge_adapters(backbone: Backbone) -> list[str]:
    """Fold the adapters into the weights and restore the original layers. Returns the changed weights' names."""
    from peft.tuners.lora import LoraLayer

    changed = set()
    for path, module in list(backbone.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge(safe_merge=True)
            backbone.set_submodule(path, module.get_base_layer())
            parent = path.rpartition(".")[0]
            changed.add(parent if isinstance(backbone.get_submodule(parent), _SplitProjection) else path)
    for path, module in list(backbone.named_modules()):
        if isinstance(module, _SplitProjection):
            backbone.set_submodule(path, module.fuse())
    return [f"{path}.weight" for path in sorted(changed)]


def _require_gradients(name: str, backbone: Backbone) -> None:
    # The A matrices start without a gradient, because the B matrices start at zero.
    adapters = {path: weight for path, weight in backbone.named_parameters() if "lora_B" in path}
    advice = "Set its `mode` to frozen, or use another backbone."
    try:
        features = backbone(255 * torch.rand(1, 3, backbone.input.size, backbone.input.size))
    except AttributeError as error:
        raise BadInput(
            f"Teacher {name!r} computes its attention without calling the layers that LoRA adapts. {advice}"
        ) from error
    gradients: tuple[Tensor | None, ...] = (None,) * len(adapters)
    if features.requires_grad:
        gradients = torch.autograd.grad(
            features, list(adapters.values()), torch.randn_like(features), allow_unused=True
        )
    for path, gradient in zip(adapters, gradients, strict=True):
        if gradient is None:
            raise BadInput(f"Teacher {name!r}: the LoRA adapter {path} gets no gradient. {advice}")
