"""A user's own likelihood, family or design gets a whole fit, from a small and layered core."""

import ast
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.extend.core import ClosedJaxpr, Jaxpr
from scipy import optimize
from support import ROOT, FromAlone, exhaustive

import jaxglm as jg
from jaxglm.designs.base import Design
from jaxglm.inference.fitting import first_pass
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import Packed
from jaxglm.runtime.arguments import resolve

rng = np.random.default_rng(14)
X = np.column_stack([np.ones(150), rng.normal(size=(150, 2))])
ETA = X @ [0.4, 0.7, -0.3]
BINARY, COUNTS = 1.0 * (rng.logistic(size=150) < ETA), 1.0 * rng.poisson(np.exp(ETA))
HEAVY = ETA + rng.standard_t(2, 150)


class Logistic(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.logaddexp(0, eta) - y * eta


class StudentT(jg.Likelihood):
    df: float

    def loss(self, y, eta):
        return (self.df + 1) / 2 * jnp.log1p((y - eta) ** 2 / self.df)


class Huber(jg.Likelihood):
    k: float = 1.345

    def loss(self, y, eta):
        size = jnp.abs(y - eta)
        return jnp.where(size < self.k, size**2 / 2, self.k * (size - self.k / 2))


class LogPoisson(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.exp(eta) - y * eta


class LocationScaleT(jg.Likelihood):
    def loss(self, y, eta):
        return eta[1] + 2.5 * jnp.log1p(((y - eta[0]) / jnp.exp(eta[1])) ** 2 / 4)


class CensoredWeibull(jg.Likelihood):
    """y is a time and whether it is an event's; η is the log scale and the log shape."""

    def loss(self, y, eta):
        z = jnp.exp(eta[1]) * (jnp.log(y[0]) - eta[0])
        return jnp.exp(z) - y[1] * (z + eta[1] - jnp.log(y[0]))


class IdentityPoisson(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.where(eta > 0, eta - y * jnp.log(eta), jnp.nan)


def check_optimum(fit, likelihood, designs, y):
    """Against SciPy's optimum of the summed loss, and the inverse of that sum's Hessian."""
    several = isinstance(designs, tuple)

    def total(coef):
        if not several:
            return jax.vmap(likelihood.loss)(y, designs @ coef).sum()
        parts = jnp.split(coef, np.cumsum([d.shape[1] for d in designs])[:-1])
        eta = jnp.stack([d @ b for d, b in zip(designs, parts, strict=True)], axis=1)
        return jax.vmap(likelihood.loss)(y, eta).sum()

    coef, stderr = np.hstack(fit.coef), np.hstack(fit.stderr)
    assert fit.converged
    with jax.enable_x64(True):
        value = jax.jit(jax.value_and_grad(total))
        other = optimize.minimize(value, coef + stderr, jac=True, options={"gtol": 1e-9})
        np.testing.assert_allclose((coef - other.x) / stderr, 0, atol=1e-4)
        np.testing.assert_allclose(fit.log_likelihood, -other.fun, rtol=1e-9)
        inverse = np.linalg.inv(jax.jit(jax.hessian(total))(coef))
    np.testing.assert_allclose(stderr, np.sqrt(np.diag(inverse)), rtol=1e-6)


def test_a_likelihood_equals_the_built_in_family():
    weights, offset = rng.uniform(0.5, 2, 150), rng.normal(size=150)
    ours = jg.fit(X, BINARY, Logistic(), weights=weights, offset=offset)
    known = sm.GLM(BINARY, X, sm.families.Binomial(), var_weights=weights, offset=offset).fit()
    np.testing.assert_allclose(ours.coef, known.params, rtol=1e-8)
    np.testing.assert_allclose(ours.stderr, known.bse, rtol=1e-6)
    assert np.isnan(ours.deviance)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).coef, ours.coef)


@pytest.mark.parametrize("likelihood", [StudentT(3.0), Huber()], ids=["t", "huber"])
def test_losses_that_are_not_strictly_convex_far_from_zero(likelihood):
    for level, signal in ((0, 1), (1e3, 1), (-50, 300)):
        y = HEAVY + level + (signal - 1) * ETA
        check_optimum(jg.fit(X, y, likelihood), likelihood, X, y)


@pytest.mark.parametrize("k", [1.345, 0.1])
def test_a_loss_that_is_no_log_likelihood_is_fitted_alike_in_any_units(k):
    y, coef = np.r_[HEAVY[:-1], 1e6], np.zeros(3)
    for _ in range(1000):
        w = np.minimum(1, k / np.abs(y - X @ coef))
        coef = np.linalg.solve(X.T * w @ X, X.T * w @ y)
    for scale in (1e-12, 1e-6, 1.0, 1e12):
        fit = jg.fit(X, scale * y, Huber(scale * k))
        assert fit.converged
        np.testing.assert_allclose(fit.coef / scale, coef, atol=1e-7)
    for scale in (1e-7, 1e-4, 1.0):
        fit = jax.jit(jg.fit)(X, scale * y, Huber(scale * k))
        assert fit.converged
        np.testing.assert_allclose(fit.coef / scale, coef, atol=1e-3)


def test_a_start_does_not_assume_that_the_predictor_is_near_the_response():
    offset = 0.5 * HEAVY.clip(-3, 3)
    for y in (1e4 * COUNTS, np.r_[COUNTS[:-1], 1000], np.ones(150), np.full(150, 5.0)):
        fit = jg.fit(X, y, LogPoisson(), offset=offset)
        known = sm.GLM(y, X, sm.families.Poisson(), offset=offset).fit(tol=1e-12)
        assert fit.converged
        np.testing.assert_allclose(fit.coef, known.params, atol=1e-7)


def test_a_formula_reads_a_vector_family_as_fit_does():
    class Categorical(jg.Family):
        def log_partition(self, theta):
            return jnp.log1p(jnp.sum(jnp.exp(theta)))

    Y = np.eye(3)[np.digitize(HEAVY, [0, 1])]
    frame = pd.DataFrame({"b": Y[:, 1], "c": Y[:, 2], "u": X[:, 1], "v": X[:, 2]})
    model = jg.glm("b + c ~ u + v", frame, Categorical())
    np.testing.assert_allclose(model.fit.coef, sm.MNLogit(Y, X).fit(disp=0).params, atol=1e-7)


def test_a_tuple_of_designs_and_a_vector_response():
    designs = (X, X[:, :2])
    for scale in (1, 1e-4, 1e5):
        y = scale * (100 + HEAVY)
        check_optimum(jg.fit(designs, y, LocationScaleT()), LocationScaleT(), designs, y)
    time = 300 * np.exp(ETA) * rng.weibull(1.5, 150)
    y = np.column_stack([time.clip(None, 600), time < 600])
    check_optimum(jg.fit(designs, y, CensoredWeibull()), CensoredWeibull(), designs, y)


def test_a_likelihood_with_a_bounded_domain():
    y = rng.poisson(40 + 8 * X[:, 1]) * 1.0
    check_optimum(jg.fit(X, y, IdentityPoisson()), IdentityPoisson(), X, y)
    # The optimum is on the edge, where a mean is 0.
    assert not jg.fit(X, COUNTS * (X[:, 1] > 0), IdentityPoisson()).converged


def test_a_batch_of_a_likelihood_has_every_status():
    design = np.column_stack([X, np.arange(150) < 8])
    quasi, rare, missing = BINARY.copy(), 1.0 * (np.arange(150) % 70 == 20), BINARY.copy()
    quasi[:8], missing[3] = 1, np.nan
    Y = np.stack([BINARY, quasi, rare, 1.0 * (X[:, 1] > 0.2), 0 * BINARY, missing])
    ours, known = (jg.fit_many(design, Y, family) for family in (Logistic(), jg.Bernoulli()))
    assert ours.status.tolist() == known.status.tolist() == [0, 1, 1, 1, 1, 4]
    np.testing.assert_array_equal(ours.diverging, known.diverging)
    np.testing.assert_allclose(ours.stderr, known.stderr, rtol=1e-6)
    np.testing.assert_allclose(ours.coef[:3, :3], known.coef[:3, :3], rtol=1e-6)


def test_a_likelihood_is_jitted_batched_and_differentiated(x64):
    def summary(df, y):
        fit = jg.fit(X, y, StudentT(df), cov="HC1")
        return fit.coef[1] + fit.stderr[2] + fit.log_likelihood

    both = jax.jit(jax.vmap(jax.value_and_grad(summary, (0, 1)), (0, None)))
    step, df = 1e-5 * np.sign(HEAVY), np.array([3, 3 + 1e-5, 3 - 1e-5])
    values, (in_df, in_y) = both(df, HEAVY)
    np.testing.assert_allclose(in_df[0], (values[1] - values[2]) / 2e-5, rtol=1e-6)
    change = both(df, HEAVY + step)[0][0] - both(df, HEAVY - step)[0][0]
    np.testing.assert_allclose(in_y[0] @ step, change / 2, rtol=1e-6)
    many = jg.fit_many(X, HEAVY, StudentT(df), in_axes={"family": 0}, cov="HC1")
    np.testing.assert_allclose(many.coef[:, 1] + many.stderr[:, 2] + many.log_likelihood, values)


def test_what_a_likelihood_cannot_do_is_named():
    with pytest.raises(ValueError, match="takes no link"):
        jg.fit(X, BINARY, Logistic(), link="probit")
    with pytest.raises(ValueError, match="no dispersion to estimate"):
        jg.fit(X, BINARY, Logistic(), dispersion="pearson")
    with pytest.raises(ValueError, match="to one number"):
        jg.fit((X, X), BINARY, Logistic())
    for too_few in (X, (X,)):
        with pytest.raises(TypeError, match="tuple of designs"):
            jg.fit(too_few, HEAVY, LocationScaleT())
    with pytest.raises(TypeError, match="Rename the field"):
        type("Shifted", (Logistic,), {"__annotations__": {"mean": float}})
    with pytest.raises(TypeError, match=r"mean\(eta\)"):
        jg.fit(X, BINARY, Logistic()).predict(X)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        (jg.Poisson(), "canonical"),
        (jg.Exponential(), "log"),
        exhaustive(jg.Normal(), "canonical"),
        exhaustive(jg.Exponential(), "canonical"),
        exhaustive(jg.Poisson(), "sqrt"),
    ],
)
def test_a_family_from_A_alone_within_its_table_and_beyond(family, link):
    """θ(μ) is interpolated for means within 17 powers of ten of 1, and searched for otherwise."""
    y = rng.gamma(4, np.exp(ETA / 3) / 4)
    Y = np.array([1e-25, 1e-16, 1e-3, 1, 1e6, 1e17, 1e25])[:, None] * y
    Y = np.vstack([Y, 1e6 + y, np.full(150, 3.0) + 1e-5 * y])
    own, known = (
        jg.fit_many(X, Y, f, link=link, dispersion=1) for f in (FromAlone(family), family)
    )
    assert own.converged.all()
    np.testing.assert_allclose(own.predict(X), known.predict(X), rtol=1e-8)
    np.testing.assert_allclose(own.stderr, known.stderr, rtol=1e-6)
    np.testing.assert_allclose(own.deviance, known.deviance, rtol=1e-5)


def test_a_default_fit_calls_log_partition_and_is_a_small_program():
    with jax.enable_x64(True):
        problem = Packed.of(resolve(X, COUNTS, jg.Poisson())._replace(dispersion=np.ones(())))
        program = jax.make_jaxpr(lambda packed: first_pass(packed.unpack()))(problem)

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for value in jax.tree.leaves(list(equation.params.values())):
                if isinstance(value, ClosedJaxpr | Jaxpr):
                    yield from equations(getattr(value, "jaxpr", value))

    every = list(equations(program.jaxpr))
    frames = (
        frame for e in every if e.source_info.traceback for frame in e.source_info.traceback.frames
    )
    assert any(frame.function_name.endswith("log_partition") for frame in frames)
    # Tracing and compiling take time in proportion to this count.
    assert len(every) < 1000


class Groups(Design):
    codes: np.ndarray

    def mv(self, x):
        return x[self.codes]

    def rmv(self, score):
        return jax.ops.segment_sum(score, self.codes, len(self.basis.T))


def test_a_design_from_two_products_equals_its_matrix(x64):
    codes = np.arange(150) % 6
    design, dummies = Groups(Basis.identity(np.ones(6)), codes), np.eye(6)[codes]
    Y = np.stack([COUNTS, COUNTS * (codes != 2)])
    ours, dense = (jg.fit_many(x, Y, jg.Poisson(), cov="HC3") for x in (design, dummies))
    assert ours.status.tolist() == dense.status.tolist() == [0, 1]
    np.testing.assert_allclose(ours.coef, dense.coef, rtol=1e-9)
    np.testing.assert_allclose(ours.stderr, dense.stderr, rtol=1e-7)
    one = jg.fit(design, COUNTS, jg.Poisson(), penalty=jg.ElasticNet(0.1))
    np.testing.assert_allclose(
        one.coef, jg.fit(dummies, COUNTS, jg.Poisson(), penalty=one.penalty).coef
    )
    gradient = jax.grad(lambda y: jg.fit(design, y, jg.Poisson()).coef[0])(jnp.asarray(COUNTS))
    np.testing.assert_allclose(gradient, (codes == 0) / COUNTS[codes == 0].sum(), atol=1e-12)


LAYERS = "numerics|families designs penalties|solvers|estimation|inference|runtime|"
LAYERS += "fit result stored special|exporting nn methods|frames"


def test_imports_point_down_and_no_class_of_family_or_penalty_is_tested():
    level = {name: k for k, names in enumerate(LAYERS.split("|")) for name in names.split()}
    public = [getattr(jg, name) for name in jg.__all__]
    bases = (jg.Family, jg.Penalty)
    built_in = {
        c.__name__
        for c in public
        if isinstance(c, type) and issubclass(c, bases) and c not in bases
    }
    for path in sorted((ROOT / "jaxglm").rglob("[!_]*.py")):
        here, tree = path.relative_to(ROOT).with_suffix("").parts[1], ast.parse(path.read_text())
        own = {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxglm."):
                assert level[node.module.split(".")[1]] <= level[here], (path, node.module)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
                named = {getattr(part, "id", "") for part in ast.walk(node.args[1])}
                assert not named & (built_in - own), (path, node.lineno)
