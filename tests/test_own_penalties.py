"""Penalties as a user writes them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, special
from support import OwnPoisson, assert_same, draw, exhaustive, slope_of

import jaxglm as jg

X, COUNTS = draw("counts", n=90, p=7, models=4)
Y, POISSON = COUNTS[0], jg.Poisson()
LABELS = np.digitize(Y + 4 * X[:, 3], [4, 6, 8])


class OwnRidge(jg.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.sum(coef[1:] ** 2) / 2


class Function(jg.Penalty):
    function: object

    def value(self, coef):
        return self.function(coef)


class Lasso(jg.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.sum(jnp.abs(coef[1:]))

    def prox(self, coef, step):
        rest, pull = coef[1:], step * self.strength
        return coef.at[1:].set(jnp.sign(rest) * jnp.maximum(jnp.abs(rest) - pull, 0))


class Triples(jg.Penalty):
    """A group lasso on consecutive triples."""

    strength: float

    def value(self, coef):
        return self.strength * jnp.sum(jnp.linalg.norm(coef[1:].reshape(-1, 3), axis=1))

    def prox(self, coef, step):
        groups = coef[1:].reshape(-1, 3)
        norms = jnp.linalg.norm(groups, axis=1, keepdims=True)
        return coef.at[1:].set((groups * jnp.maximum(1 - step * self.strength / norms, 0)).ravel())


class Box(jg.Penalty):
    low: float
    high: float

    def value(self, coef):
        return jnp.where(jnp.all((coef[1:] >= self.low) & (coef[1:] <= self.high)), 0, jnp.inf)

    def prox(self, coef, step):
        return coef.at[1:].set(jnp.clip(coef[1:], self.low, self.high))


class Positive(jg.Penalty):
    def value(self, coef):
        return 0.0

    def prox(self, coef, step):
        return coef.at[1:].max(0)


class Nuclear(jg.Penalty):
    def value(self, coef):
        return jnp.sum(jnp.linalg.svd(coef[1:], compute_uv=False))

    def prox(self, coef, step):
        U, s, Vt = jnp.linalg.svd(coef[1:], full_matrices=False)
        return coef.at[1:].set(U * jnp.maximum(s - step, 0) @ Vt)


class PoissonLoss(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.exp(eta) - y * eta


def gradient_of(fit, design, y):
    """That of the mean loss under a canonical link, with the intercept's taken out."""
    centred = design - np.r_[0, design[:, 1:].mean(0)]
    return centred.T @ (fit.predict(design) - y) / len(y)


def hard_designs(kind, trials):
    """Tall and wide, of one shape: with scales far apart, and dependent or nearly so."""
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        design, y = draw(kind, n=60, p=25, seed=trial)
        y[:2] = [0, 1] if kind == "binary" else y[:2]
        design[:, 1:] += [0, 1, 100][trial % 3] * design[:, [1]]
        if trial % 2:
            design[:, 5], design[:, 6], design[:, 7] = design[:, 4], 3, 2000 + design[:, 7]
            design[:, 10:13] = 0
        design[:, 1:] *= 10 ** rng.uniform(-1, 1, 24) if trial % 4 < 2 else 1
        design[:, 1:] *= 10 ** rng.uniform(-3, 3, 24) if trial % 5 < 2 else 1
        rows = rng.choice([15, 60])
        yield trial, design[:rows], y[:rows], 10 ** rng.uniform(-3, -0.5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (POISSON, {"cov": "HC3"}),
        exhaustive(OwnPoisson(), {"cluster": np.arange(90) // 5}),
        exhaustive(jg.NegativeBinomial(), {}),
        exhaustive(POISSON, {"dtype": np.float32}),
        exhaustive(POISSON, {"solver": jg.Optax(optax.lbfgs())}),
    ],
)
def test_a_users_ridge_is_the_ridge(family, options):
    """Also where only the penalty determines a column, for being aliased or separating."""
    group = np.arange(90) < 10
    design, y = np.c_[X, X[:, 1], group], np.floor(Y**1.5) * ~group
    got, want = (
        jg.fit(design, y, family, penalty=kind(0.3), **options) for kind in (OwnRidge, jg.Ridge)
    )
    assert got.converged
    assert_same(got, want, 1e-3 if "dtype" in options else 1e-6)


@pytest.mark.exhaustive
def test_what_a_penalty_does_not_determine_is_aliased_or_separated():
    group, factors = np.arange(90) < 10, np.r_[0, np.ones(6), 0, 0]
    own = Function(lambda b: jnp.sum(factors * b**2) / 2)
    design = np.c_[X, 2 * X[:, 0], group]
    got, want = (
        jg.fit(design, Y * ~group, POISSON, penalty=a) for a in (own, jg.Ridge(1, factors))
    )
    assert got.status == jg.Status.SEPARATED
    assert got.aliased[7] and got.diverging[8]
    assert_same(got, want, 1e-6, ("stderr", "deviance", "df_model"))
    got, want = (jg.fit(X[:5], Y[:5], POISSON, penalty=a(1e-3)) for a in (OwnRidge, jg.Ridge))
    assert_same(got, want, 1e-6)


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda b: jnp.sum(jnp.log1p(100 * b[1:] ** 2)) / 10, None),
        exhaustive(lambda b: 5 * jnp.sum(jnp.diff(b[1:], 2) ** 2), None),
        exhaustive(lambda b: jnp.sum(jnp.sqrt(1e-6 + b[1:] ** 2)) / 5, None),
        exhaustive(lambda b: jnp.sum(jnp.abs(b[1:]) ** 1.5), np.zeros(7)),
        exhaustive(lambda b: -jnp.sum(jnp.log(b[1:])) / 1000, np.full(7, 0.1)),
    ],
)
def test_a_smooth_penalty_has_its_minimum_and_its_errors(function, start, x64):
    def total(coef):
        return jnp.sum(jnp.exp(X @ coef) - Y * (X @ coef)) + 90 * function(coef)

    fit = jg.fit(X, Y, POISSON, penalty=Function(function), start=start)
    assert fit.converged
    H = jax.jit(jax.hessian(total))(fit.coef)
    assert np.linalg.eigvalsh(H).min() > 0
    np.testing.assert_allclose(np.linalg.solve(H, jax.jit(jax.grad(total))(fit.coef)), 0, atol=1e-8)
    np.testing.assert_allclose(fit.stderr**2, np.diag(np.linalg.inv(H)), rtol=1e-5)


@pytest.mark.parametrize("kind", [Triples, exhaustive(Lasso)])
def test_a_kink_without_a_prox_is_right_or_not_converged(kind):
    class Bare(jg.Penalty):
        strength: float
        value = kind.value

    strengths = np.geomspace(1e-3, 3, 40)
    bare, want = (jg.fit_many(X, Y, POISSON, penalty=a(strengths)) for a in (Bare, kind))
    assert want.converged.all()
    assert 0 < bare.converged.sum() < 40
    np.testing.assert_allclose(bare.coef[bare.converged], want.coef[bare.converged], atol=1e-7)


@pytest.mark.parametrize(
    ("family", "kind"), [(POISSON, "counts"), exhaustive(jg.Bernoulli(), "binary")]
)
def test_a_group_lasso_meets_its_kkt_conditions(family, kind):
    zeros = 0
    for trial, design, y, strength in hard_designs(kind, 40):
        fit = jg.fit(design, y, family, penalty=Triples(strength))
        assert fit.converged, trial
        g, b = gradient_of(fit, design, y)[1:].reshape(-1, 3), fit.coef[1:].reshape(-1, 3)
        norms, sizes = np.linalg.norm(b, axis=1), design[:, 1:].std(0).reshape(-1, 3)
        miss = (g + strength * b / np.where(norms > 0, norms, 1)[:, None]) / (sizes + strength)
        assert np.abs(miss[norms > 0]).max(initial=0) < 1e-7, trial
        assert np.all(np.linalg.norm(g[norms == 0], axis=1) <= strength * (1 + 1e-6)), trial
        assert np.isnan(fit.stderr).all()
        zeros += np.sum(norms == 0)
    assert zeros > 40


@pytest.mark.exhaustive
def test_a_users_lasso_is_the_lasso():
    for trial, design, y, strength in hard_designs("counts", 40):
        got, want = (
            jg.fit(design, y, POISSON, penalty=a(strength)) for a in (Lasso, jg.ElasticNet)
        )
        assert got.converged, trial
        if not want.converged:
            g = gradient_of(got, design, y)[1:] / strength
            assert np.all(np.abs(g + np.sign(got.coef[1:])) < (got.coef[1:] == 0) + 1e-5), trial
            continue
        np.testing.assert_allclose(got.predict(design), want.predict(design), rtol=1e-6)
        if trial % 2 == 0:
            np.testing.assert_array_equal(got.coef == 0, want.coef == 0)
            assert got.df_model == pytest.approx(want.df_model)
    single = jg.fit(X, Y, POISSON, penalty=Lasso(0.2), dtype=np.float32)
    assert_same(single, jg.fit(X, Y, POISSON, penalty=jg.ElasticNet(0.2)), 1e-4)
    net = jg.ElasticNet(0.2, 0.5, np.arange(7.0))

    class Net(jg.Penalty):
        value, prox = staticmethod(net.value), staticmethod(net.prox)

    got, want = (jg.fit(X, Y + 1, jg.Gamma(), penalty=a) for a in (Net(), net))
    assert_same(got, want, 1e-7)


@pytest.mark.parametrize(
    ("penalty", "low", "high"),
    [(Box(0.01, 0.3), 0.01, 0.3), exhaustive(Positive(), 0, np.inf)],
    ids=["box", "positive"],
)
def test_constraints_hold_exactly(penalty, low, high):
    for trial, design, y, _ in hard_designs("positive", 40):
        fit = jg.fit(design, y, jg.Normal(), penalty=penalty)
        assert fit.converged, trial
        b, g = fit.coef[1:], gradient_of(fit, design, y)[1:] / (design[:, 1:].std(0) + 1e-6)
        assert np.all((b >= low) & (b <= high))
        miss = np.where(b == low, np.minimum(g, 0), np.where(b == high, np.maximum(g, 0), g))
        assert np.abs(miss).max() < 1e-7, trial


@pytest.mark.exhaustive
def test_a_curved_constraint_holds_to_rounding():
    class Ball(jg.Penalty):
        def value(self, coef):
            return jnp.where(jnp.linalg.norm(coef[1:]) <= 0.2, 0, jnp.inf)

        def prox(self, coef, step):
            return coef.at[1:].multiply(jnp.minimum(1, 0.2 / jnp.linalg.norm(coef[1:])))

    for trial, design, y, _ in hard_designs("counts", 12):
        if len(y) < design.shape[1]:
            continue  # the optimum need not be on the ball
        fit = jg.fit(design, y, POISSON, penalty=Ball())
        assert fit.converged, trial
        g = gradient_of(fit, design, y)[1:]
        np.testing.assert_allclose(fit.coef[1:], -0.2 * g / np.linalg.norm(g), atol=1e-5)


@pytest.mark.exhaustive
def test_statuses_under_a_prox():
    group = np.arange(90) < 10
    design, binary = np.c_[X, group], Y > 5
    down, up = (
        jg.fit(design, y, jg.Bernoulli(), penalty=Positive())
        for y in (binary & ~group, binary | group)
    )
    assert down.converged and down.coef[7] == 0
    assert up.status in (jg.Status.SEPARATED, jg.Status.NOT_CONVERGED)
    fits = jg.fit_many(X, np.stack([Y, 0 * Y, Y]), POISSON, penalty=Lasso(np.array([1, 1, np.nan])))
    assert fits.status.tolist() == [0, jg.Status.SEPARATED, jg.Status.INVALID]

    class Mismatched(Lasso):
        def value(self, coef):
            return super().value(coef) / 2

    assert not jg.fit(X, Y, POISSON, penalty=Mismatched(0.1)).converged


@pytest.mark.exhaustive
def test_a_nuclear_norm_lowers_a_multinomials_rank():
    design = X * np.r_[1, 10.0 ** np.linspace(-2, 2, 6)]
    path = jg.path(design, LABELS, jg.Multinomial(), penalty=Nuclear(), strengths=8)
    assert path.fits.converged.all()
    ranks = []
    for strength, B in zip(path.strengths, path.coef, strict=True):
        means = special.softmax(np.c_[np.zeros(90), design @ B], axis=1)
        G = design[:, 1:].T @ (np.eye(4)[LABELS] - means)[:, 1:] / 90 / strength
        U, s, Vt = np.linalg.svd(B[1:])
        ranks.append(rank := np.sum(s > 1e-12))
        np.testing.assert_allclose(G @ Vt[:rank].T, U[:, :rank], atol=1e-5)
        assert 1 - 1e-5 < np.linalg.norm(G, 2) < 1 + 1e-5
    assert ranks[0] == 0 and set(ranks) == {0, 1, 2, 3}


@pytest.mark.exhaustive
def test_a_penalty_on_a_tuple_of_designs(x64):
    class Spread(jg.Likelihood):
        def loss(self, y, eta):
            return eta[1] + ((y - eta[0]) / jnp.exp(eta[1])) ** 2 / 2

    class Second(jg.Penalty):
        def value(self, coef):
            return Lasso(0.05).value(coef[1])

        def prox(self, coef, step):
            return coef[0], Lasso(0.05).prox(coef[1], step)

    def total(z):
        eta = X[:, :3] @ z[:3], z[3] + X[:, 1:] @ (z[4:10] - z[10:])
        return Spread().loss(Y, eta).mean() + 0.05 * z[4:].sum()

    bounds, both = [(None, None)] * 4 + [(0, None)] * 12, jax.jit(jax.value_and_grad(total))
    z = optimize.minimize(both, np.zeros(16), jac=True, bounds=bounds, tol=1e-15).x
    fit = jg.fit((X[:, :3], X), Y, Spread(), penalty=Second())
    assert fit.converged and np.any(fit.coef[1] == 0)
    np.testing.assert_allclose(np.concatenate(fit.coef), np.r_[z[:4], z[4:10] - z[10:]], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "y", "penalty"),
    [
        (POISSON, Y, lambda t: Triples(0.3 + t)),
        exhaustive(POISSON, Y, lambda t: Box(-0.05 + t, 0.1 + t)),
        exhaustive(POISSON, Y, lambda t: Function(lambda b: jnp.sum(jnp.log1p((2 + t) * b**2)))),
        exhaustive(jg.Multinomial(4), LABELS, lambda t: Nuclear().with_strength(0.06 + t / 9)),
    ],
    ids=["groups", "box", "closure", "nuclear"],
)
def test_gradients_match_differences(family, y, penalty, x64):
    design = np.c_[X, np.zeros((90, 3))] if isinstance(penalty(0), Triples) else X
    direction = np.random.default_rng(0).normal(size=design.shape) * (design.std(0) > 0)

    def total(t, y):
        fit = jg.fit(design + t * direction, y, family, penalty=penalty(t), weights=1 + t * X[:, 1])
        return jnp.sum(jnp.sin(fit.coef)) + fit.deviance / 90 + fit.df_model

    both = jax.jit(
        lambda t: jax.vmap(jax.value_and_grad(total), (None, 0))(t, np.stack([y, y * np.nan]))
    )
    np.testing.assert_allclose(
        both(0.0)[1], [slope_of(lambda t: both(t)[0][0], 1e-5), 0], rtol=1e-5
    )


@pytest.mark.exhaustive
def test_paths_and_cross_validation_take_any_penalty_and_a_likelihood():
    options = {"strengths": 6, "folds": np.arange(90) % 3}
    want = jg.cross_validate(X, COUNTS, POISSON, **options)
    got = jg.cross_validate(X, COUNTS, PoissonLoss(), penalty=Lasso(None), **options)
    np.testing.assert_allclose(got.strengths, want.strengths, rtol=1e-5)
    np.testing.assert_allclose(np.diff(got.deviance), np.diff(want.deviance), atol=1e-4)
    np.testing.assert_allclose(got.fit.coef, want.fit.coef, atol=1e-5)

    differences = np.diff(np.eye(7)[1:], axis=0)
    smooth = jg.path(X, Y, POISSON, penalty=Function(lambda b: jnp.sum((differences @ b) ** 2) / 2))
    ridge = jg.path(X, Y, POISSON, penalty=jg.Ridge(1, differences.T @ differences))
    assert_same(smooth.fits, ridge.fits, 1e-5, ("coef", "df_model"))
    assert smooth.fits.df_model[0] < 2.1 and smooth.fits.df_model[-1] > 5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "function",
    [lambda b: 0.03 * jnp.sum(jnp.logaddexp(b / 0.03, -b / 0.03)), lambda b: jnp.sum(b**4)],
    ids=["nearly kinked", "flat"],
)
def test_the_grid_of_a_smooth_penalty_spans_the_fits(function):
    deviance = jg.path(X, Y, POISSON, penalty=Function(lambda b: function(b[1:]))).fits.deviance
    null, full = jg.fit(X[:, :1], Y, POISSON).deviance, jg.fit(X, Y, POISSON).deviance
    explained = (null - deviance) / (null - full)
    assert 0.001 < explained[0] < 0.2 and explained[-1] > 0.9


@pytest.mark.exhaustive
def test_a_formula_chooses_the_strength_of_a_users_penalty():
    data = pd.DataFrame(X[:, 1:], columns=list("abcdef")).assign(y=Y)
    got, want = (jg.glm("y ~ .", data, POISSON, penalty=a(None)) for a in (Lasso, jg.ElasticNet))
    np.testing.assert_allclose(got.coef, want.coef, atol=1e-5)
    assert "Lasso" in str(pickle.loads(pickle.dumps(got)).summary())


def test_mistakes_are_named():
    class Short(Lasso):
        def prox(self, coef, step):
            return coef[1:]

    for call, message in [
        (lambda: jg.fit(X, Y, POISSON, penalty=Short(0.1)), r"shape \(7,\); it gave shape \(6,\)"),
        (lambda: jg.fit(X, Y, POISSON, penalty=Function(jnp.square)), "to one number"),
        (lambda: jg.fit(X, Y, POISSON, penalty=Lasso(1), solver=jg.Optax(optax.sgd(1))), "Newton"),
        (lambda: jg.path(X, Y, POISSON, penalty=Lasso(1), l1_ratio=1), "the penalty itself"),
        (lambda: jg.path(X, Y, POISSON, penalty=jg.Firth()), "a strength to vary"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
