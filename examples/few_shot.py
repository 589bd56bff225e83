"""Train a network through a GLM layer, so that ten rows are enough to learn a new task.

A regression task is a tuning curve: counts whose log rate is a sum of waves in x. In a
classification task, each of three classes has its own phase of such a wave. The network never sees
those forms. It learns features in which a ridge fit does well.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxglm as jg

SHOTS, QUERIES = 10, 30


def draw_counts(key):
    inputs, amplitudes, counts = jax.random.split(key, 3)
    x = jax.random.uniform(inputs, (SHOTS + QUERIES,), minval=-3, maxval=3)
    waves = jnp.stack([jnp.ones_like(x), jnp.sin(1.5 * x), jnp.cos(1.5 * x)], axis=1)
    rate = jnp.exp(1.5 + waves @ (0.6 * jax.random.normal(amplitudes, (3,))))
    return x[:, None], jax.random.poisson(counts, rate).astype(float)


def draw_classes(key):
    phases, turns, noise = jax.random.split(key, 3)
    labels = jnp.arange(SHOTS + QUERIES) % 3
    phase = 2 * jnp.pi * (labels / 3 + jax.random.uniform(phases))
    phase += 0.3 * jax.random.normal(noise, labels.shape)
    x = (phase % (2 * jnp.pi) - 2 * jnp.pi * jax.random.bernoulli(turns, 0.5, labels.shape)) / 2
    return x[:, None], labels


TASKS = {"counts": (jg.Poisson(), draw_counts), "classes": (jg.Multinomial(3), draw_classes)}


def loss(model, tasks):
    """The mean deviance of each task's queries, and the share of fits that converged."""
    features, layer = model

    def one(x, y):
        X = jax.vmap(features)(x)
        eta, status = layer(X[:SHOTS], y[:SHOTS], X[SHOTS:])
        return layer.deviance(y[SHOTS:], eta).mean(), status == jg.Status.CONVERGED

    deviance, converged = jax.vmap(one)(*tasks)
    return deviance.mean(), converged.mean()


def train(features, family, draw_task, steps):
    model = (features, jg.nn.GLMLayer(family, strength=0.3))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(0.02, steps))
    )

    @eqx.filter_jit
    def step(model, state, key):
        tasks = jax.vmap(draw_task)(jax.random.split(key, 32))
        measured, gradient = eqx.filter_value_and_grad(loss, has_aux=True)(model, tasks)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, updates), state, measured

    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for key in jax.random.split(jax.random.key(1), steps):
        model, state, _ = step(model, state, key)
    # The same new tasks for every model; the update that each step also makes is thrown away.
    tests = [step(model, state, key)[2] for key in jax.random.split(jax.random.key(2), 50)]
    return *jnp.array(tests).mean(axis=0), model[1].strength


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    network = eqx.nn.MLP(1, 8, 32, 2, jnp.tanh, key=jax.random.key(0))
    for kind in options.tasks:
        print(f"Held-out deviance of {kind}, on 1,600 new tasks of {SHOTS} shots")
        for name, features in (("raw features", eqx.nn.Identity()), ("learned features", network)):
            deviance, converged, strength = train(features, *TASKS[kind], options.steps)
            print(
                f"{name:>18}: {deviance:.2f}  (strength {strength:.2g}, {converged:.1%} converged)"
            )


if __name__ == "__main__":
    main()
