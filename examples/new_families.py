"""Two count regressions that no built-in family covers, each from its log-partition function."""

import jax.numpy as jnp
import numpy as np

import jaxglm as jg
from jaxglm import special


class ZeroTruncatedPoisson(jg.Family):
    """Counts from 1, such as nights in hospital. θ is the log of the rate before truncation."""

    def log_partition(self, theta):
        return special.log_expm1_exp(theta)

    def in_support(self, y):
        return y >= 1

    def log_base_measure(self, y, dispersion):
        return -special.log_gamma(y + 1)


class ConwayMaxwellPoisson(jg.Family):
    """P(y) ∝ λ^y / y!^ν, so θ = (log λ, ν). Above ν = 1 the variance is below the mean.

    A has no closed form. Its sum stops at `most`, which must lie far above any likely count.
    """

    most: int = 100

    def statistic(self, y):
        return jnp.stack([y, -special.log_gamma(y + 1)])

    def log_partition(self, theta):
        counts = jnp.arange(self.most + 1, dtype=theta.dtype)
        return special.logsumexp(jnp.sum(theta[:, None] * self.statistic(counts), axis=0))

    def in_support(self, y):
        return (y >= 0) & (y <= self.most)

    def log_base_measure(self, y, dispersion):
        return 0.0


def report(family, fit, truth, poisson):
    coef, stderr = np.hstack(fit.coef), np.hstack(fit.stderr)
    print(f"\n{type(family).__name__}: {jg.Status(fit.status).name}")
    for true, estimate, error in zip(truth, coef, stderr, strict=True):
        print(f"  true {true:5.2f}   estimate {estimate:5.2f} ± {error:.2f}")
    print(f"  furthest from the truth by {np.max(np.abs(coef - truth) / stderr):.1f} errors")
    print(f"  AIC {fit.aic:.0f}, against {poisson.aic:.0f} for a plain Poisson")


def main():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(2000), rng.uniform(-1, 1, 2000)])

    family, y = ZeroTruncatedPoisson(), rng.poisson(np.exp(X @ [0.2, 0.6]))
    seen = y > 0
    fits = [jg.fit(X[seen], y[seen], f) for f in (family, jg.Poisson())]
    report(family, fits[0], [0.2, 0.6], fits[1])
    print(" ", jg.check_family(family))

    # log λ depends on X, and ν is one number: a design for each.
    family, counts = ConwayMaxwellPoisson(), np.arange(101)
    theta = np.column_stack([X @ [2.5, 0.6], np.full(len(X), 1.8)])
    log_prob = family.log_prob(counts, theta[:, None])
    y = np.argmax(log_prob + rng.gumbel(size=log_prob.shape), axis=1)
    report(family, jg.fit((X, X[:, :1]), y, family), [2.5, 0.6, 1.8], jg.fit(X, y, jg.Poisson()))
    print(" ", jg.check_family(family, support=counts))


if __name__ == "__main__":
    main()
