"""Values and derivatives far out, against mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtri_exp

import jaxglm as jg
from jaxglm.families.links import LINKS
from jaxglm.numerics import roots, special
from jaxglm.numerics.tails import critical_value, log_two_sided, normal_quantile

pytestmark = pytest.mark.usefixtures("x64")
POINTS = [0.0, 0.3, 5.0, -5.0, 40.0, -40.0, 700.0, -700.0]


def _gumbel(eta):
    return -mp.expm1(-mp.exp(eta)) if eta < 10 else mp.mpf(1), mp.exp(-mp.exp(eta))


# μ and 1 − μ, each without cancellation.
MEANS = {
    "identity": lambda e: (e, 1 - e),
    "log": lambda e: (mp.exp(e), -mp.expm1(e)),
    "softplus": lambda e: (mp.log1p(mp.exp(e)), 1 - mp.log1p(mp.exp(e))),
    "logit": lambda e: (1 / (1 + mp.exp(-e)), 1 / (1 + mp.exp(e))),
    "probit": lambda e: (mp.ncdf(e), mp.ncdf(-e)),
    "cloglog": _gumbel,
    "loglog": lambda e: _gumbel(-e)[::-1],
    "cauchit": lambda e: (0.5 + mp.atan(e) / mp.pi, 0.5 - mp.atan(e) / mp.pi),
    "inverse": lambda e: (1 / e, 1 - 1 / e),
    "inverse_squared": lambda e: (e**-0.5, 1 - e**-0.5),
    "sqrt": lambda e: (e**2, 1 - e**2),
}


def _binary(y, m, rest):
    return -y * mp.log(m) - (1 - y) * mp.log(rest)


# Each loss as the family states it; they differ from A − y θ only by a function of y.
LOSSES = {
    "normal": (jg.Normal(), [-0.7], lambda y, m, _: (m - y) ** 2 / 2),
    "binomial": (jg.Binomial(), [0.0, 0.25, 1.0], _binary),
    "poisson": (jg.Poisson(), [0.0, 3.0], lambda y, m, _: m - y * mp.log(m)),
    "nb": (
        jg.NegativeBinomial(0.5),
        [0.0, 3.0],
        lambda y, m, _: (y + 2) * mp.log1p(m / 2) - y * mp.log(m),
    ),
    "gamma": (jg.Gamma(), [3.0], lambda y, m, _: y / m + mp.log(m)),
    "inverse-gaussian": (jg.InverseGaussian(), [3.0], lambda y, m, _: y / (2 * m**2) - 1 / m),
    "tweedie": (
        jg.Tweedie(1.5),
        [0.0, 3.0],
        lambda y, m, _: 2 * (m**0.5 - 1) + 2 * y * (m**-0.5 - 1),
    ),
}


def derivatives(fn, x, order):
    """By central differences, with enough digits to resolve 1e-304 beside 1."""
    with mp.workdps(460):
        h, x = mp.mpf(10) ** -30, mp.mpf(x)
        low2, low, mid, high, high2 = (fn(x + k * h) if abs(k) < order else 0 for k in range(-2, 3))
        third = (high2 - 2 * high + 2 * low - low2) / (2 * h**3)
        return [mid, (high - low) / (2 * h), (high - 2 * mid + low) / h**2, third][: order + 1]


@pytest.fixture(scope="module")
def means():
    """The slow part of the reference, shared by the families."""
    cache = {}

    def mean(link, eta):
        if (link, eta) not in cache:
            cache[link, eta] = MEANS[link](eta)
        return cache[link, eta]

    return mean


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_with_every_link(name, means):
    family, responses, loss = LOSSES[name]
    y, eta = (a.ravel() for a in np.meshgrid(responses, POINTS))
    found = jax.jit(
        jax.vmap(
            lambda y, eta: {
                k: family.likelihood(LINKS[k], None, y.dtype).row_terms(y, eta, False)
                for k in MEANS
            }
        )
    )(y, eta)
    faults, checked = [], 0
    for link, terms in found.items():
        for yi, x, got in zip(y, eta, np.array(terms).T, strict=True):
            if (
                link in ("sqrt", "inverse_squared", "inverse")
                and x <= 0
                and (x == 0 or link != "inverse")
            ):
                continue
            with mp.workdps(460):
                mean, rest = means(link, mp.mpf(x))
            if not family.means[0] < mean or (name == "binomial" and rest <= 0):
                assert not np.isfinite(got).all()
                continue
            want = np.array(
                [float(v) for v in derivatives(lambda e, k=link, y=yi: loss(y, *means(k, e)), x, 2)]
            )
            if np.isfinite(want).all():
                checked += 1
                # Where a loss is linear in η, its curvature is a difference of terms of this size.
                rounding = [
                    0,
                    1e-300,
                    1e-14 * abs(want[1]) * (x == 0 or link in ("identity", "inverse", "sqrt")),
                ]
                if not np.isclose(got, want, rtol=1e-9, atol=np.maximum(rounding, 1e-300)).all():
                    faults.append((link, yi, x, got, want))
    assert not faults, "\n".join(map(str, faults))
    assert checked > 40


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda x: special.softpluses(x)[0], lambda x: mp.log1p(mp.exp(x))),
        (special.log_ndtr, lambda x: mp.log(mp.ncdf(x))),
        (special.log_gumbel, lambda x: mp.log(_gumbel(x)[0])),
        (special.expm1, mp.expm1),
        (
            lambda a: special.box_cox(jnp.asarray(0.9), a),
            lambda a: mp.expm1(0.9 * a) / a if a else 0.9,
        ),
    ],
    ids=["softplus", "log_ndtr", "log_gumbel", "expm1", "box_cox"],
)
def test_special_functions_to_third_order(ours, exact):
    points = np.array([0.0, 1e-3, 1.5, -2.4, 6.0, -19.0, -21.0, 37.0, -45.0, -700.0])
    orders = [ours]
    for _ in range(3):
        orders.append(jax.grad(orders[-1]))
    got = np.array(jax.jit(jax.vmap(lambda x: [f(x) for f in orders]))(points)).T
    want = [[float(v) for v in derivatives(exact, x, 3)] for x in points]
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-300)
    np.testing.assert_allclose(got[:, :3], np.array(want)[:, :3], rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 5e-6)])
def test_the_poisson_peak_has_no_cancellation(dtype, tolerance):
    x = np.array([0, 1e-9, 0.5, 1, 7, 100, 1e6, 3e9, 1e18], dtype)
    with mp.workdps(60):
        want = [float(v * mp.log(v or 1) - v - mp.loggamma(v + 1)) for v in map(mp.mpf, x.tolist())]
    np.testing.assert_allclose(
        jax.jit(special.log_poisson_peak)(x), want, rtol=tolerance, atol=tolerance
    )


def test_students_t():
    t, df = np.meshgrid([0, 1e-3, 0.7, 2, 9, 300, 1e9, 1e200], [0.3, 1, 2.5, 5, 40, 1e3])
    with mp.workdps(40):
        pairs = zip(map(mp.mpf, t.flat), map(mp.mpf, df.flat), strict=True)
        want = [
            float(mp.log(mp.betainc(v / 2, 0.5, 0, v / (v + x**2), regularized=True)))
            for x, v in pairs
        ]
    np.testing.assert_allclose(np.ravel(log_two_sided(t, df)), want, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(
        log_two_sided(t[0, :5], np.full(5, 1e13)), log_two_sided(t[0, :5], None), atol=1e-9
    )
    for tail in (0.9, 0.05, 1e-9):
        np.testing.assert_allclose(
            critical_value(jnp.asarray(tail), df[:, 0]), stats.t.isf(tail / 2, df[:, 0]), rtol=1e-8
        )


def test_the_lean_where_is_jnp_where():
    values = [0, 1.5, True, np.float32(2), np.arange(3.0), jnp.asarray(0.5), jnp.ones((2, 1), "f4")]
    conditions = [True, jnp.asarray(False), np.array([True, False, True])]
    for case in itertools.product(conditions, values, values):
        ours, theirs = special.where(*case), jnp.where(*case)
        assert jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_array_equal(ours, theirs)
    for order in (lambda c, x: (c, x, 0), lambda c, x: (c, 0.0, x)):
        traced = jax.make_jaxpr(lambda c, x, f=order: special.where(*f(c, x)))(True, np.float32(1))
        assert len(traced.eqns) == 1


def test_the_root_finder_in_an_open_bracket():
    def cube_root(a, wanted=True):
        return roots.find_root(lambda x: x**3 - a, jnp.ones_like(a), 0, 1e-12 * a, wanted)

    a = np.array([1e-30, 0.2, 27, 1e40])
    np.testing.assert_allclose(jax.vmap(cube_root)(a), np.cbrt(a), rtol=1e-14)
    np.testing.assert_allclose(jax.grad(jax.grad(cube_root))(8.0), -2 / 9 * 8 ** (-5 / 3))
    assert cube_root(jnp.asarray(8.0), False) == 1
    assert np.isnan(roots.find_root(lambda x: -1 / x, jnp.ones(()), 0, 0.0))

    def secant(level):
        return roots.search(
            lambda x: (jnp.tanh(x) - level, None),
            jnp.asarray(0.1),
            0,
            tolerance=1e-9,
            value_at_low=-level,
            give_up=lambda x, _: x > 1e3,
        )

    ends = jax.vmap(secant)(np.array([0.5, 2]))
    np.testing.assert_allclose(ends.x, [np.arctanh(0.5), np.inf], rtol=1e-12)
    assert ends.evaluations.max() < 12
    assert roots.last_inside(lambda x: x >= -3, jnp.asarray(0.7), jnp.asarray(-1.0)) == -3
    log_p = np.array([-0.1, -59, -61, -1e3, -1e12, -np.inf])
    np.testing.assert_allclose(jax.vmap(normal_quantile)(log_p), ndtri_exp(log_p), rtol=1e-12)
