"""The layer that says how unlike the training photos a photo is."""

from collections.abc import Mapping

from torch import Tensor, nn


class UnfamiliarHead(nn.Module):
    """Gives sigmoid((distance - threshold) / spread), for the cosine distance of features to the nearest centre.

    As a score with its threshold at one half, it is held to the same parity limits as a probability.
    """

    def __init__(self, scale: Tensor, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.centres = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.centres.load_state_dict({"weight": weight.contiguous(), "bias": bias}, assign=True)

    @classmethod
    def around(cls, centres: Tensor, threshold: float, spread: float, usual_length: Tensor) -> "UnfamiliarHead":
        """The head for centres of length 1, and for features of about this length."""
        return cls(1 / usual_length, -centres / spread, centres.new_full((len(centres),), (1 - threshold) / spread))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], prefix: str = "") -> "UnfamiliarHead":
        """The head whose weights have this prefix in a saved state."""
        return cls(state[f"{prefix}scale"], state[f"{prefix}centres.weight"], state[f"{prefix}centres.bias"])

    def forward(self, features: Tensor) -> Tensor:
        """One score per image, shaped (images, 1)."""
        # With a usual length of 1 before normalising, the squares neither overflow nor vanish in FP16.
        directions = nn.functional.normalize(features * self.get_buffer("scale"))
        return self.centres(directions).amin(dim=1, keepdim=True).sigmoid()
