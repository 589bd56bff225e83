"""Families written from A alone, against the built-in ones and against a hand-written loop."""

import numpy as np
from workloads import Workload


def _families():
    import jax.numpy as jnp

    import jaxglm as jg

    class Poisson(jg.Family):
        def log_partition(self, theta):
            return jnp.exp(theta)

    class Bernoulli(jg.Family):
        def log_partition(self, theta):
            return jnp.logaddexp(0, theta)

    class Exponential(jg.Family):
        def log_partition(self, theta):
            return -jnp.log(-theta)

    return {
        "Poisson": (jg.Poisson(), Poisson(), None),
        "Bernoulli": (jg.Bernoulli(), Bernoulli(), None),
        "Exponential, log link": (jg.Exponential(), Exponential(), "log"),
        "Bernoulli, probit link": (jg.Bernoulli(), Bernoulli(), "probit"),
    }


def scalar_jobs(dtype, scale):
    """For each title, the calls that fit the same batch."""
    import jaxglm as jg

    rng = np.random.default_rng(0)
    work = Workload("Poisson", 3_000, 700, 7).scaled(scale)
    X, counts = work.data()
    eta = 0.3 * rng.normal(size=(work.models, work.columns)) @ X.T
    responses = [
        counts,
        rng.logistic(size=eta.shape) < eta,
        rng.exponential(np.exp(eta)),
        rng.normal(size=eta.shape) < eta,
    ]
    for (name, (built_in, own, link)), Y in zip(_families().items(), responses, strict=True):

        def fit(family, Y=Y * 1.0, link=link):
            return lambda: jg.fit_many(X, Y, family, link=link, dtype=dtype, progress=False).coef

        title = f"{name}, {work.models:,} x ({work.rows} x {work.columns})"
        yield title, {"built in": fit(built_in), "from A alone": fit(own)}


def conway_maxwell_job(dtype, scale):
    """log λ on four columns and one ν, with A summed over the counts to 60."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.special import gammaln

    import jaxglm as jg

    class ConwayMaxwellPoisson(jg.Family):
        def statistic(self, y):
            return jnp.stack([y, -gammaln(y + 1)])

        def log_partition(self, theta):
            counts = jnp.arange(61, dtype=theta.dtype)
            return jax.nn.logsumexp(theta[0] * counts - theta[1] * gammaln(counts + 1))

    rng, models, rows = np.random.default_rng(0), max(2, round(300 * scale)), 500
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 3))])
    log_rate = 2 + 0.2 * rng.normal(size=(models, 4)) @ X.T
    counts = np.arange(61.0)
    log_factorials = np.cumsum(np.log(counts.clip(1)))
    logits = log_rate[..., None] * counts - 1.5 * log_factorials
    Y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1).astype(float)

    def newton(y):
        # The moments are written out. There is no line search, check, deviance or standard error.
        T = jnp.asarray(np.stack([counts, -log_factorials]), dtype)
        Z = jnp.asarray(np.stack([np.pad(X, ((0, 0), (0, 1))), np.eye(5)[[4] * rows]], 1), dtype)
        observed = jnp.stack([y, -gammaln(y + 1)], axis=1)

        def step(state):
            shares = jax.nn.softmax(Z @ state[0] @ T)
            mean = shares @ T.T
            second = (shares @ (T[:, None] * T).reshape(4, -1).T).reshape(-1, 2, 2)
            H = jnp.einsum("nap,nab,nbq->pq", Z, second - mean[:, None] * mean[..., None], Z)
            gradient = jnp.einsum("nap,na->p", Z, mean - observed)
            move = jnp.linalg.solve(H, gradient)
            return state[0] - move, gradient @ move

        start = jnp.array([jnp.log(y.mean()), 0, 0, 0, 1], dtype), jnp.ones((), dtype)
        tolerance = 1e-10 if dtype == "float64" else 1e-4
        return jax.lax.while_loop(lambda state: state[1] > tolerance, step, start)[0]

    loop = jax.jit(jax.vmap(newton))

    def by_hand():
        with jax.enable_x64(dtype == "float64"):
            return np.asarray(loop(Y.astype(dtype)))

    def ours(family=ConwayMaxwellPoisson()):  # noqa: B008
        return np.hstack(jg.fit_many((X, X[:, :1]), Y, family, dtype=dtype, progress=False).coef)

    title = f"Conway-Maxwell-Poisson, {models:,} x ({rows} x 5)"
    return title, {"a hand-written Newton loop": by_hand, "from A alone": ours}
