"""The campaign of `campaign.py`, for ordinal, zero-inflated and hurdle models.

    python tests/campaign_models.py SEED [--cells ordinal/logit,inflated/nb] [--models 1000]

The oracle is the textbook log-likelihood in NumPy, differentiated by complex steps. It fails on
any count of the first four kinds, or if the last passes one fit in 50. The counts are

    coef      CONVERGED, but a Newton step would move an estimate by over 1e-3 standard errors
    stderr    CONVERGED, but a standard error is off by over 1e-3 of itself
    status    separation is not as a linear programme finds it
    below     the likelihood is below that of a simpler model
    gave_up   NOT_CONVERGED
"""

import argparse
import warnings
from collections import Counter

import numpy as np
from scipy import special
from support import separated_rows

import jaxglm as jg

N, P, K = 60, 3, 4
CDFS = {
    "logit": lambda t: 1 / (1 + np.exp(-t)),
    "probit": lambda t: special.erfc(-t / 2**0.5) / 2,
    "cloglog": lambda t: 1 - np.exp(-np.exp(np.where(t.real > 5, 5, t))),
}
CELLS = [f"ordinal/{link}" for link in CDFS]
CELLS += [f"{kind}/{count}" for kind in ("inflated", "hurdle") for count in ("poisson", "nb")]


def design(rng, models):
    """A normal column, a skewed one and a rare indicator."""
    shape = (models, N)
    rare = np.arange(N) < rng.integers(3, 25, (models, 1))
    return np.stack([rng.normal(size=shape), rng.lognormal(0, 0.8, shape), rare], axis=-1)


def linear(X, coef):
    return np.einsum("bnp,bp->bn", X, coef)


def ordinal_likelihood(link, X, y, offset, theta):
    below = CDFS[link](theta[:, None, P:] - (linear(X, theta[:, :P]) + offset)[..., None])
    shares = np.diff(below, prepend=0, append=1)
    return np.log(np.take_along_axis(shares, y[..., None], -1)).sum(axis=(1, 2))


def zero_likelihood(kind, X, y, offset, theta):
    """The coefficients of X, those of its first two columns for the zeros, and any log α."""
    eta = linear(X, theta[:, : P + 1]) + offset
    p = CDFS["logit"](linear(X[..., :2], theta[:, P + 1 : P + 3]))
    if theta.shape[1] == P + 3:
        own, none = y * eta - np.exp(eta) - special.gammaln(y + 1), -np.exp(eta)
    else:
        size = np.exp(-theta[:, -1:])
        log = np.log(1 + np.exp(eta) / size)
        own = special.loggamma(y + size) - special.loggamma(size) - special.gammaln(y + 1)
        own, none = own + y * (eta - np.log(size) - log) - size * log, -size * log
    if kind == "hurdle":
        return np.where(y == 0, np.log(1 - p), np.log(p / (1 - np.exp(none))) + own).sum(axis=1)
    return np.where(y == 0, np.log(p + (1 - p) * np.exp(none)), np.log(1 - p) + own).sum(axis=1)


def misses(likelihood, theta, stderr):
    """The Newton step that is left, in standard errors, and the relative error of `stderr`."""
    axes = np.eye(theta.shape[1])

    def gradient(theta):
        return np.stack([likelihood(theta + 1e-20j * a).imag / 1e-20 for a in axes], axis=1)

    H = np.stack([gradient(theta - 1e-5 * a) - gradient(theta + 1e-5 * a) for a in axes], 1) / 2e-5
    # Beyond these the oracle's own digits do not suffice.
    sound = np.isfinite(H).all(axis=(1, 2))
    sound[sound] = np.linalg.cond(H[sound]) < 1e6
    inverse = np.linalg.inv(H[sound])
    errors = np.einsum("bpp->bp", inverse) ** 0.5
    step = np.einsum("bpq,bq->bp", inverse, gradient(theta)[sound]) / errors
    wrong = stderr[sound] / errors[:, : stderr.shape[1]] - 1
    return {
        "checked": sound.sum(),
        "coef": np.sum(~(np.abs(step).max(axis=1, initial=0) < 1e-3)),
        "stderr": np.sum(~(np.abs(wrong).max(axis=1, initial=0) < 1e-3)),
    }


def ordinal(link, rng, models):
    X, offset = design(rng, models), rng.normal(0, 0.5, (models, N))
    coef = rng.normal(size=(models, P)) * rng.lognormal(0, 1, (models, 1))
    latent = linear(X, coef) + rng.logistic(size=offset.shape)
    cuts = np.sort(np.argsort(rng.random((models, N - 1)))[:, : K - 1], axis=1)
    y = np.sum(np.argsort(np.argsort(latent))[..., None] > cuts[:, None], axis=-1)
    fits = jg.fit_many(X, y, jg.Ordinal(), link=link, offset=offset)
    ok, found = fits.converged, Counter()
    theta = np.c_[fits.coef, fits.thresholds][ok]
    stderr = np.c_[fits.stderr, fits.thresholds_stderr][ok]
    found.update(
        misses(lambda t: ordinal_likelihood(link, X[ok], y[ok], offset[ok], t), theta, stderr)
    )
    for X1, y1, status in zip(X, y, fits.status, strict=True):
        upper, lower = (np.c_[-X1, np.eye(K + 1)[y1 + k, 1:-1]] for k in (1, 0))
        ends = np.r_[upper[y1 < K - 1], -lower[y1 > 0]]
        separated = separated_rows(ends, np.ones(len(ends))).any()
        found["status"] += status <= jg.Status.SEPARATED and separated != status
    return fits, found


def zeros(kind, count, rng, models):
    X, offset = np.insert(design(rng, models), 0, 1, axis=2), rng.normal(0, 0.5, (models, N))
    coef = rng.normal([0.8, 0, 0, 0], [1, 0.5, 0.2, 0.7], (models, P + 1))
    size = rng.lognormal(1, 1.5, (models, 1))
    noise = rng.gamma(size, 1 / size, offset.shape) if count == "nb" else 1
    y = rng.poisson(np.exp(linear(X, coef) + offset) * noise)
    y *= rng.logistic(size=y.shape) > linear(X[..., :2], rng.normal([-2, 0], [2, 1], (models, 2)))
    wrap = jg.Hurdle if kind == "hurdle" else jg.ZeroInflated
    family = jg.NegativeBinomial(method="ml") if count == "nb" else jg.Poisson()
    fits = jg.fit_many((X, X[..., :2]), y, wrap(family), offset=offset)
    ok, found, theta = fits.converged, Counter(), np.hstack(fits.coef)
    simpler = [jg.fit_many(X, y, family, offset=offset)] * (kind == "inflated")
    if count == "nb":
        ok, theta = (
            ok & (fits.family.family.alpha > 1e-3),
            np.c_[theta, np.log(fits.family.family.alpha)],
        )
        simpler.append(jg.fit_many((X, X[..., :2]), y, wrap(jg.Poisson()), offset=offset))
    stderr = np.hstack(fits.stderr)[ok]
    found.update(
        misses(lambda t: zero_likelihood(kind, X[ok], y[ok], offset[ok], t), theta[ok], stderr)
    )
    ended = fits.status <= jg.Status.BOUNDARY
    for other in simpler:
        below = fits.log_likelihood < other.log_likelihood - 1e-5
        found["below"] += np.sum(ended & other.converged & below)
    return fits, found


def run(cell, seed, models):
    """The counts of one cell, and whether they are acceptable."""
    (kind, variant), rng = cell.split("/"), np.random.default_rng([seed, CELLS.index(cell)])
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        fits, found = (
            ordinal(variant, rng, models)
            if kind == "ordinal"
            else zeros(kind, variant, rng, models)
        )
    found.update(jg.Status(status).name.lower() for status in fits.status)
    found["gave_up"] = found.pop("not_converged", 0)
    faults = sum(found[name] for name in ("coef", "stderr", "status", "below"))
    good = not faults and found["gave_up"] <= models / 50 and found["checked"] > models / 5
    return {name: int(count) for name, count in found.items() if count}, good


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int)
    parser.add_argument("--cells", default=",".join(CELLS))
    parser.add_argument("--models", type=int, default=1000)
    options, passed = parser.parse_args(), True
    for cell in options.cells.split(","):
        counts, good = run(cell, options.seed, options.models)
        print(f"{cell:18}{counts}", flush=True)
        passed &= good
    raise SystemExit(not passed)
