"""The data that every contender fits. It is seeded, so each process can make its own copy."""

from typing import NamedTuple

import numpy as np

ALPHA = 0.2


class Workload(NamedTuple):
    family: str
    models: int
    rows: int
    columns: int
    own_designs: bool = False

    def __str__(self) -> str:
        design = "own designs" if self.own_designs else "shared design"
        return f"{self.family} {self.models:,} x ({self.rows:,} x {self.columns}), {design}"

    def scaled(self, scale: float) -> "Workload":
        return self._replace(models=max(2, round(self.models * scale)))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """An intercept and standard normal columns, with coefficients of sd 0.3."""
        rng = np.random.default_rng(0)
        X = rng.normal(size=(self.models,) * self.own_designs + (self.rows, self.columns))
        X[..., 0] = 1
        coef = 0.3 * rng.normal(size=(self.models, self.columns))
        eta = np.einsum("mnp,mp->mn", X, coef) if self.own_designs else coef @ X.T
        if self.family == "logistic":
            return X, (rng.logistic(size=eta.shape) < eta).astype(float)
        noise = rng.gamma(1 / ALPHA, ALPHA, eta.shape) if self.family == "NB" else 1
        return X, rng.poisson(np.exp(1 + eta) * noise).astype(float)


WORKLOADS = {
    "poisson": Workload("Poisson", 10_000, 1_000, 10),
    "logistic": Workload("logistic", 10_000, 1_000, 10),
    "own-designs": Workload("logistic", 2_000, 500, 10, own_designs=True),
    "nb": Workload("NB", 20_000, 100, 4),
}
