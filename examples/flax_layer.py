"""A `GLMLayer` in a flax NNX network, whose features and ridge strength are both trained."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxglm as jg


class FewShot(nnx.Module):
    def __init__(self, rngs):
        self.features = nnx.Linear(6, 4, rngs=rngs)
        self.log_strength = nnx.Param(jnp.zeros(()))

    def __call__(self, X, y):
        """The deviance of a task's last rows, under the fit to its first 20."""
        layer = jg.nn.GLMLayer(jg.Poisson(), strength=jnp.exp(self.log_strength[...]))
        features = self.features(X)
        eta, _ = layer(features[:20], y[:20], features[20:])
        return layer.deviance(y[20:], eta).mean()


@nnx.jit
def step(network, optimizer, X, Y):
    loss, gradient = nnx.value_and_grad(lambda network: jax.vmap(network)(X, Y).mean())(network)
    optimizer.update(network, gradient)
    return loss


def main():
    # Every task's counts depend on the first two inputs alone, each in its own way.
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(32, 40, 6)), rng.normal(0, 0.5, (32, 1, 2))
    Y = rng.poisson(np.exp(1 + np.sum(X[..., :2] * slopes, axis=-1)))

    network = FewShot(nnx.Rngs(0))
    optimizer = nnx.Optimizer(network, optax.adam(0.05), wrt=nnx.Param)
    losses = [step(network, optimizer, X, Y) for _ in range(60)]
    print(f"The held-out deviance went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f"The strength is now {jnp.exp(network.log_strength[...]):.3f}.")


if __name__ == "__main__":
    main()
