"""The work that `gpu.py` runs on a card, and that `h100.py` compiles for one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from workloads import Workload

import jaxglm as jg


class Answer(NamedTuple):
    """With the models on the first axis."""

    estimates: jax.Array
    errors: jax.Array | None
    """Their standard errors, if they have any."""
    whole: object = None
    """All that the call returned, so that no compiler leaves a part of it out."""


class Job(NamedTuple):
    data: Callable[[], tuple]
    """The arrays that the models share, and those that have the models on their first axis."""
    call: Callable[..., Answer]
    """A function of those arrays and a dtype."""
    where: str
    """The arrays are NumPy's ("host"), or on the device ("device"), or there and traced ("jit")."""
    copies: int = 1
    """How many times the models are repeated to fill a card."""
    like: str | None = None
    """For a peer, the job of ours whose answer it should give."""

    def arrays(self, dtype, models=None, copies=1):
        """The arguments, with the first `models` repeated; and how many models that makes."""
        shared, own = self.data()
        stack = scipy.sparse.vstack if any(map(scipy.sparse.issparse, own)) else np.concatenate
        own = [stack([a[:models]] * copies) for a in own]
        arrays = [a if self.where == "host" else a.astype(dtype) for a in (*shared, *own)]
        return arrays, own[0].shape[0] if own else 1

    def function(self, dtype):
        call = partial(self.call, dtype=dtype)
        return jax.jit(call) if self.where == "jit" else call


def _batch(*shape, stored=float, **options):
    X, Y = Workload(*shape, **options).data()
    return ((), (X, Y.astype(stored))) if X.ndim == 3 else ((X,), (Y.astype(stored),))


_counts = partial(_batch, "Poisson", 4096, 1000, 10, stored=np.int16)
_genes = partial(_batch, "NB", 20_000, 100, 4)
_own_designs = partial(_batch, "logistic", 1024, 500, 10, own_designs=True)
_tasks = partial(_batch, "Poisson", 1000, 200, 16, own_designs=True)


def _with_separation():
    """One model in a hundred has no count in a group."""
    (X,), (Y,) = _counts()
    X[:, 1] = X[:, 1] > 1
    Y[::100, X[:, 1] == 1] = 0
    return (X,), (Y,)


def _sparse_counts():
    (X,), (Y,) = _counts()
    return (X,), (scipy.sparse.csr_array(Y * (np.random.default_rng(1).random(Y.shape) < 0.05)),)


def _classes():
    (X, _), rng = Workload("Poisson", 1, 500, 10).data(), np.random.default_rng(1)
    logits = X @ rng.normal(0, 0.3, (2048, 10, 5))
    return (X,), (np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1),)


def _tall():
    X, (y,) = Workload("logistic", 1, 1_000_000, 50).data()
    return (X, y), ()


def _factors(rows=500_000):
    rng = np.random.default_rng(1)
    level = rng.integers(200, size=rows)
    X = scipy.sparse.csr_array((np.ones(rows), (np.arange(rows), level)))
    return (X, rng.random(rows) < rng.uniform(0.2, 0.8, 200)[level]), ()


def _genotypes():
    X, (y,) = Workload("logistic", 1, 20_000, 10).data()
    rng = np.random.default_rng(1)
    G = rng.binomial(2, rng.permutation(np.geomspace(0.3, 0.005, 1024))[:, None], (1024, len(y)))
    return (X, y), (G.astype(np.int8),)


class OwnPoisson(jg.Family):
    def log_partition(self, theta):
        return jnp.exp(theta)


def _many(family, **options):
    def call(X, Y, dtype):
        fits = jg.fit_many(X, Y, family, dtype=dtype, progress=False, **options)
        return Answer(fits.coef, fits.stderr, fits)

    return call


def _one(X, y, dtype):
    fit = jg.fit(X, y, jg.Bernoulli(), dtype=dtype)
    return Answer(fit.coef[None], fit.stderr[None])


def _scan(test, X, y, G, dtype):
    tests = jg.scan(X, G, y, jg.Bernoulli(), test, dtype=dtype, progress=False)
    return Answer(tests.coef, tests.stderr)


def _path(X, Y, dtype):
    strengths = np.geomspace(0.5, 5e-4, 30)
    path = jg.path(X, Y, jg.Poisson(), strengths=strengths, dtype=dtype, progress=False)
    return Answer(path.coef, None)


def _gradient(X, Y, dtype):
    def loss(Y):
        return jnp.sum(jg.fit_many(X, Y, jg.Poisson(), dtype=dtype).coef ** 2)

    return Answer(jax.grad(loss)(Y), None)


def _layer(X, Y, dtype):
    """The gradient in the features of each task's deviance on its held-out half."""
    layer, half = jg.nn.GLMLayer(jg.Poisson(), strength=0.1), Y.shape[1] // 2

    def loss(X, y):
        return jnp.sum(layer.deviance(y[half:], layer(X[:half], y[:half], X[half:])[0]))

    return Answer(jax.vmap(jax.grad(loss))(X, Y), None)


def _newton(X, y):
    """Five steps of IRLS, with no test of convergence or of anything else."""
    eta = jnp.log((y + y.mean()) / 2)
    for _ in range(5):
        mean = jnp.exp(eta)
        factor = jax.scipy.linalg.cho_factor(X.T @ (mean[:, None] * X))
        coef = jax.scipy.linalg.cho_solve(factor, X.T @ (mean * (eta - 1) + y))
        eta = X @ coef
    inverse = jax.scipy.linalg.cho_solve(factor, jnp.eye(len(coef), dtype=coef.dtype))
    return Answer(coef, jnp.diag(inverse) ** 0.5)


def _glmax(X, y):
    import glmax

    fit = glmax.fit(glmax.Poisson(), X, y)
    return Answer(fit.params.beta, glmax.infer(fit).se)


def _peer(one):
    def call(X, Y, dtype):
        with jax.default_matmul_precision("highest"):
            return jax.vmap(one, (None, 0))(X, Y)

    return Job(_counts, call, "jit", 8, "poisson-jit")


JOBS = {
    "poisson-jit": Job(_counts, _many(jg.Poisson()), "jit", 32),
    "poisson-device": Job(_counts, _many(jg.Poisson()), "device", 32),
    "poisson-host": Job(_counts, _many(jg.Poisson()), "host", 32),
    "plain-newton": _peer(_newton),
    "glmax": _peer(_glmax),
    "nb": Job(_genes, _many(jg.NegativeBinomial()), "host"),
    "sparse-counts": Job(_sparse_counts, _many(jg.Poisson()), "host", 32),
    "separated-host": Job(_with_separation, _many(jg.Poisson()), "host", 8),
    "separated-jit": Job(_with_separation, _many(jg.Poisson(), diagnose=True), "jit", 8),
    "gradient": Job(_counts, _gradient, "jit", 8),
    "own-family": Job(_counts, _many(OwnPoisson()), "jit", 32),
    "own-designs": Job(_own_designs, _many(jg.Bernoulli()), "jit", 8),
    "multinomial": Job(_classes, _many(jg.Multinomial(5)), "jit"),
    "tall": Job(_tall, _one, "host"),
    "factors": Job(_factors, _one, "host"),
    "scan": Job(_genotypes, partial(_scan, "score"), "host", 32),
    "scan-wald": Job(_genotypes, partial(_scan, "wald"), "host", 4),
    "path": Job(partial(_batch, "Poisson", 64, 2000, 50), _path, "host", 4),
    "layer": Job(_tasks, _layer, "jit"),
}
