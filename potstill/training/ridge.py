"""A linear map between two sets of vectors, in closed form."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import RidgeCV

# As multiples of the inputs' mean eigenvalue, so that they suit any scale and any number of rows.
_PENALTIES = np.logspace(-3, 1, 9)


@dataclass(frozen=True)
class LinearMap:
    """A ridge regression."""

    weight: np.ndarray
    """Shaped (outputs, inputs)."""
    bias: np.ndarray

    @classmethod
    def fit(cls, inputs: np.ndarray, outputs: np.ndarray) -> "LinearMap":
        """The fit whose penalty gives the least leave-one-out error."""
        inputs = inputs.astype(np.float64)
        mean_eigenvalue = max(float(inputs.var(axis=0).mean()), 1e-12) * len(inputs)
        ridge = RidgeCV(alphas=mean_eigenvalue * _PENALTIES).fit(inputs, outputs.astype(np.float64))
        weight = ridge.coef_.reshape(outputs.shape[1], -1)
        return cls(weight.astype(np.float32), np.atleast_1d(ridge.intercept_).astype(np.float32))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs for rows of inputs."""
        return inputs @ self.weight.T + self.bias
