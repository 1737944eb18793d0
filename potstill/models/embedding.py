"""The layer that turns a backbone's features into an embedding."""

from collections.abc import Mapping

from torch import Tensor, nn

WIDTH = 256
"""Of an embedding, unless the student has fewer features or there are fewer photos to learn from."""


class EmbeddingHead(nn.Module):
    """A linear layer on centred features, whose output is scaled to length 1. `weight` is shaped (width, inputs)."""

    def __init__(self, centre: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.width = len(weight)
        self.register_buffer("centre", centre)
        self.projection = nn.Linear(len(centre), self.width, bias=bias is not None, device="meta")
        state = {"weight": weight.contiguous()} | ({} if bias is None else {"bias": bias})
        self.projection.load_state_dict(state, assign=True)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], prefix: str = "") -> "EmbeddingHead":
        """The head whose weights have this prefix in a saved state."""
        return cls(state[f"{prefix}centre"], state[f"{prefix}projection.weight"], state.get(f"{prefix}projection.bias"))

    def forward(self, features: Tensor) -> Tensor:
        """An embedding of length 1 per image."""
        # Centred first: folded into the bias, the mean would cancel only after FP16 had rounded it.
        return nn.functional.normalize(self.projection(features - self.get_buffer("centre")))
