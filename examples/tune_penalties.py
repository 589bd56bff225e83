"""Give each column its own ridge penalty, tuned by gradient descent on a validation loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxglm as jg

COLUMNS, USEFUL = 40, 4
rng = np.random.default_rng(0)
truth = np.r_[1.0, 0.5, -0.5, 0.4, -0.3, np.zeros(COLUMNS - USEFUL)]


def draw(n):
    X = np.column_stack([np.ones(n), rng.normal(size=(n, COLUMNS))])
    return X, rng.poisson(np.exp(X @ truth)).astype(float)


training, validation, test = draw(80), draw(300), draw(5000)


def deviance(log_penalties, X, y):
    factors = jnp.concatenate([jnp.zeros(1), jnp.exp(log_penalties)])
    fit = jg.fit(*training, jg.Poisson(), penalty=jg.Ridge(1.0, factors))
    return fit.unit_deviance(X, y).mean()


def main():
    measure = jax.jit(
        jax.value_and_grad(
            lambda logs: (deviance(logs, *validation), deviance(logs, *test)), has_aux=True
        )
    )
    shared = min(
        (jnp.full(COLUMNS, log, float) for log in np.linspace(-5, 3, 33)),
        key=lambda logs: measure(logs)[0][0],
    )

    optimizer = optax.adam(0.1)
    tuned, state = shared, optimizer.init(shared)
    for _ in range(200):
        updates, state = optimizer.update(measure(tuned)[1], state)
        tuned = optax.apply_updates(tuned, updates)

    for name, logs in (("best single penalty", shared), ("one for each column", tuned)):
        print(
            "{}: validation deviance {:.3f}, test deviance {:.3f}".format(name, *measure(logs)[0])
        )
    useful, noise = (np.exp(np.median(logs)) for logs in np.split(tuned, [USEFUL]))
    print(f"Median penalty: {useful:.3f} on the {USEFUL} useful columns, {noise:.1f} on the noise")


if __name__ == "__main__":
    main()
