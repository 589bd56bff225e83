"""How much each row moves a coefficient: one gradient in the weights, checked against refits."""

import jax
import numpy as np

import jaxglm as jg

jax.config.update("jax_enable_x64", True)

N = 200
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
y = rng.gamma(4, np.exp(X @ [0.5, 0.3, -0.2]) / 4)
X[17, 1], y[17] = -2.0, 4.0  # a row that does not belong


def slope(weights):
    return jg.fit(X, y, jg.Gamma(), weights=weights).coef[1]


def refits(change):
    """The slope with each row's weight changed in turn."""
    return jg.fit_many(X, y, jg.Gamma(), weights=1 + change * np.eye(N)).coef[:, 1]


def main():
    whole, influence = jax.device_get(jax.jit(jax.value_and_grad(slope))(np.ones(N)))
    nudged, dropped = (refits(1e-4) - refits(-1e-4)) / 2e-4, refits(-1) - whole

    print(f"The slope is {whole:.4f}. Its change when a row is dropped:")
    print("  row  from the gradient  from a refit")
    for row in np.argsort(-np.abs(influence))[:5]:
        print(f"{row:5}{-influence[row]:19.4f}{dropped[row]:14.4f}")
    print(f"Correlation over all rows: {np.corrcoef(-influence, dropped)[0, 1]:.4f}")
    print(f"Largest gap to refits with a nudged weight: {np.abs(influence - nudged).max():.1e}")


if __name__ == "__main__":
    main()
