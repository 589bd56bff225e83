"""What differs on an accelerator, as far as a CPU can show it. See also `pytest --as-gpu`."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import OwnPoisson, assert_same, draw, exhaustive

import jaxglm as jg
from jaxglm.numerics import compiling, ldl, platforms, products
from jaxglm.runtime import transfers
from jaxglm.runtime.sources import Source
from jaxglm.runtime.streamed import choice

X, COUNTS = draw("counts", n=200, models=70)
COUNTS[2] *= X[:, 1] > 0
X[:, 2] = X[:, 1] > 0  # so that model 2 is separated
CASES = (COUNTS > 6) * 1.0
CASES[2] = CASES[1]
G = np.random.default_rng(0).binomial(2, 0.2, (50, 200)).astype(np.int8)
G[4] = (CASES[0] == 0) & (np.arange(200) < 12)  # a variant with no case


@pytest.fixture
def platform(monkeypatch):
    """A function that makes the host choose as it would for another kind of device."""
    return lambda name: monkeypatch.setattr(platforms, "_platform", lambda _: name)


@pytest.fixture
def programs(monkeypatch):
    """The name and the arguments' types of each program that is called."""
    called, find = [], compiling.jit._find

    def recording(self, args):
        program, leaves = find(self, args)
        called.append((program, [jax.typeof(a) for a in leaves], jax.config.jax_enable_x64))
        return program, leaves

    monkeypatch.setattr(compiling.jit, "_find", recording)
    return called


def texts(programs):
    for program, types, x64 in {entry[0]: entry for entry in programs}.values():
        with jax.enable_x64(x64):
            yield program.jitted.lower(*types).as_text()


# A GPU's formulas


@pytest.mark.parametrize("p", [1, 5, 13, exhaustive(12), exhaustive(41)])
def test_the_unrolled_factors_skip_the_same_columns_as_the_loop(p, x64):
    rng = np.random.default_rng(p)
    A = rng.normal(size=(3, 2 * p, p))
    A[1, :, p // 2] = A[1, :, : p // 2].sum(axis=1)
    A[2, :, -1] = 0
    H = A.mT @ A
    floor = 1e-10 * np.diagonal(H, axis1=1, axis2=2)
    lower, pivots = jax.jit(jax.vmap(ldl._by_halves))(H, floor)
    np.testing.assert_allclose(lower @ H @ lower.mT, pivots[..., None] * np.eye(p), atol=1e-9)
    assert np.array_equal(np.triu(lower), np.broadcast_to(np.eye(p), H.shape))
    assert np.argwhere(pivots <= floor).tolist() == [[1, p // 2], [2, p - 1]]


@pytest.mark.parametrize("p", [1, 2, 7, 10])
def test_a_gram_matrix_by_diagonals(p, x64):
    rng = np.random.default_rng(p)
    Qt, w = rng.normal(size=(p, 30)), rng.random((2, 30))
    got = products._gram_by_diagonals(jnp.asarray(Qt), jnp.asarray(w))
    np.testing.assert_allclose(got, np.einsum("an,mn,bn->mab", Qt, w, Qt), atol=1e-12)
    np.testing.assert_array_equal(got, got.mT)


def test_a_formula_for_gpus_is_traced_only_for_one_and_has_the_usual_derivatives():
    traced = []

    def f(x):
        return platforms.by_platform(jnp.sin, lambda x: traced.append(x) or jnp.tan(x), x)

    x = jnp.arange(3.0)
    np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(f)))(x), -np.sin(x), atol=1e-6)
    assert not traced
    for name, operation in {"tpu": "stablehlo.sine", "cuda": "tan"}.items():
        text = jax.jit(jax.vmap(f)).trace(x).lower(lowering_platforms=(name,)).as_text()
        assert operation in text and bool(traced) == (name == "cuda")


# What crosses the bus


@contextlib.contextmanager
def guarded():
    """`jax.transfer_guard` in every thread. It yields the arrays that are fetched all the same.

    The guard does not see NumPy read a CPU's memory, so this refuses that too.
    """
    kind, fetched, device_get = type(jnp.zeros(1)), [], jax.device_get
    value, asked = kind._value, set()

    def get(tree):
        arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]
        fetched.extend(arrays), asked.update(map(id, arrays))
        return device_get(tree)

    def read(array):
        assert id(array) in asked, f"An array of shape {array.shape} was read by the host."
        return value.fget(array)

    def no_buffer(*_):
        raise BufferError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_get", get)
        patch.setattr(kind, "_value", property(read))
        if sys.version_info >= (3, 12):
            patch.setattr(kind, "__buffer__", no_buffer)
        jax.config.update("jax_transfer_guard", "disallow")
        try:
            yield fetched
        finally:
            jax.config.update("jax_transfer_guard", None)


RESIDENT = {
    "own family": (lambda X, Y: jg.fit_many(X, Y, OwnPoisson(), chunk_size=16), X, COUNTS),
    "weights": (
        lambda X, Y, w: jg.fit_many(X, Y, jg.Poisson(), weights=w, chunk_size=16),
        *(X, COUNTS.astype(np.int16), COUNTS % 3),
    ),
    "alpha": (lambda X, Y: jg.fit_many(X, Y, jg.NegativeBinomial()), X, COUNTS),
    "classes": (lambda X, Y: jg.fit_many(X, Y, jg.Multinomial()), X, COUNTS[3:] % 3),
    "score": (lambda *a: jg.scan(*a, jg.Bernoulli(), chunk_size=16), X, G, CASES[0]),
    "firth": (lambda *a: jg.scan(*a, jg.Bernoulli(), "wald", firth=0.05), X, G - 0.3, CASES[0]),
    "linear": (lambda *a: jg.scan(*a, jg.Normal(), chunk_size=16), X, G, COUNTS[:3]),
}


@pytest.mark.parametrize(
    "name",
    ["own family", "score", *map(exhaustive, ["weights", "alpha", "classes", "firth", "linear"])],
)
def test_data_on_a_device_stays_there(name, x64):
    call, *arrays = RESIDENT[name]
    want, there = call(*arrays), jax.device_put(arrays)
    with guarded() as fetched:
        got = call(*there)
    assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(got))
    assert fetched and all(a.size <= 3 or a.dtype in (bool, np.int32) for a in fetched)
    assert max(a.size for a in fetched) < 2 * got.status.size  # a chunk is rounded up
    np.testing.assert_array_equal(got.status, want.status)
    np.testing.assert_allclose(got.stderr, want.stderr, rtol=1e-4)
    assert not any(a.is_deleted() for a in there)


def test_the_guard_sees_what_numpy_reads():
    array = jnp.arange(3)
    with guarded(), pytest.raises(AssertionError, match="read by the host"):
        np.ravel(array + array) if sys.version_info >= (3, 12) else (array + array).tolist()


def test_an_undeclared_code_is_found_on_the_device_too():
    coded = np.where(np.arange(200) == 7, -9, G).astype(np.int8)
    with pytest.raises(ValueError, match="missing=-9"):
        jg.scan(X, jnp.asarray(coded), CASES[0], jg.Bernoulli())


@pytest.fixture
def sent(monkeypatch):
    """The NumPy arrays that are put on a device."""
    arrays, device_put = [], jax.device_put

    def put(tree, *where):
        arrays.extend(a for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray))
        return device_put(tree, *where)

    monkeypatch.setattr(jax, "device_put", put)
    return arrays


def test_counts_cross_once_in_their_stored_dtype(sent, platform):
    platform("gpu")
    X, Y = draw("counts", n=256, p=8, models=512)
    got = jg.fit_many(X, Y.astype(np.int16), jg.Poisson(), chunk_size=128)
    assert [(a.dtype, a.shape) for a in sent if a.size > X.size] == [(np.int16, (128, 256))] * 4
    assert got.coef.dtype == np.float64
    assert_same(got, jg.fit_many(X, Y, jg.Poisson(), chunk_size=128), 1e-12)


@pytest.mark.parametrize("scanned", [False, True])
def test_sparse_counts_cross_sparse(scanned, sent, platform):
    platform("gpu")
    X, Y = draw("counts", n=1000, p=2, models=256)
    Y *= np.random.default_rng(0).random(Y.shape) < 0.04

    def call(Y, y=Y[0]):
        return jg.scan(X, Y, y, jg.Poisson()) if scanned else jg.fit_many(X, Y, jg.Poisson())

    got = call(scipy.sparse.csc_array(Y))
    assert 0 < sum(a.nbytes for a in sent) < Y.nbytes / 2
    np.testing.assert_allclose(got.stderr, call(Y).stderr, rtol=1e-10, equal_nan=False)


@pytest.mark.parametrize("stored", [bool, np.uint8, np.int64, np.float16, np.longdouble])
def test_what_is_sent_arrives_whole(stored, platform, monkeypatch):
    platform("gpu")
    monkeypatch.setattr(transfers, "_BLOCK", 1000)
    values = (np.arange(3003).reshape(143, 21) % 50 == 3).astype(stored)
    if stored == np.int64:
        values *= 2**40  # which JAX's int32 would wrap round
    forms = [values]
    if stored != np.float16:
        # Entries that are given twice add up.
        once = scipy.sparse.csr_array(values)
        twice = np.repeat(once.data, 2), np.repeat(once.indices, 2), 2 * once.indptr
        twice[0][::2] = 0
        forms += [Source("X", once), Source("X", scipy.sparse.csr_array(twice, once.shape))]
    for form in forms:
        got = transfers.sent_whole(form, np.dtype("float32"))
        np.testing.assert_array_equal(got, values.astype(np.float32), strict=True)


@pytest.mark.parametrize("stored", [bool, np.uint8])
def test_entries_that_are_stored_twice_add_up_as_in_scipy(stored, platform):
    platform("gpu")
    given = scipy.sparse.csr_array((np.full(4, 200).astype(stored), [7, 3, 7, 3], [0, 4]), (1, 900))
    for dtype in stored, np.float32:
        np.testing.assert_array_equal(transfers.sent(given, np.dtype(dtype)), given.toarray())
    assert given.nnz == 4


# Where the work is done


@pytest.mark.parametrize("room", [np.inf, 0])
def test_an_accelerator_streams_only_an_x_that_it_cannot_hold(
    room, platform, programs, monkeypatch
):
    X, y = draw("counts", n=5000, p=4)
    want = jg.fit(X, y, OwnPoisson())
    platform("gpu"), programs.clear()
    monkeypatch.setattr(choice, "free_bytes", lambda _: room)
    got = jg.fit(scipy.sparse.csr_array(X), y, OwnPoisson())
    assert any("callback" in text for text in texts(programs)) == (room == 0)
    assert_same(got, want, 1e-7, ("coef", "stderr"))


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_design_of_factors_is_multiplied_on_the_device(name, platform, programs):
    platform(name)
    level = np.arange(20_000) % 40
    y = np.random.default_rng(0).poisson(2, len(level))
    fit = jg.fit(scipy.sparse.csr_array(np.eye(40)[level]), y, jg.Poisson())
    assert programs and not any("callback" in text for text in texts(programs))
    np.testing.assert_allclose(fit.stderr, np.bincount(level, y) ** -0.5, rtol=1e-3)


def _reports(fit):
    return fit.pvalues, fit.conf_int(), fit.predict(X), fit.wald(np.eye(3)[1:]).pvalues


ON_A_TPU = {
    "fit": lambda: _reports(jg.fit(X, COUNTS[0], jg.Poisson(), cluster=np.arange(200) // 10)),
    "separated": lambda: jg.fit_many(X, COUNTS, jg.Poisson()).deviance,
    "alpha": lambda: jg.moderate(jg.fit_many(X, COUNTS[3:], jg.NegativeBinomial())).pvalues,
    "scan": lambda: jg.scan(X, G, CASES[0], jg.Bernoulli(), firth=0.05).pvalues,
    "classes": lambda: jg.fit(X, COUNTS[0] % 3, jg.Multinomial()).pvalues,
    "folds": lambda: jg.cross_validate(X, COUNTS[0], jg.Poisson(), strengths=4).deviance,
    "formula": lambda: jg.glm("y ~ x", {"y": COUNTS[0], "x": X[:, 1]}, jg.Poisson()).pvalues,
}


@pytest.mark.parametrize(
    "name", ["separated", *map(exhaustive, sorted(ON_A_TPU.keys() - {"separated"}))]
)
def test_a_tpu_is_never_asked_for_float64(name, platform, programs):
    want = ON_A_TPU[name]()
    platform("tpu"), programs.clear()
    got = ON_A_TPU[name]()
    assert programs and not any("f64>" in text for text in texts(programs))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=0.01, atol=1e-3)


def test_nothing_asks_for_the_cpu_back_end(monkeypatch, platform):
    """JAX's own callbacks do, and fail where JAX_PLATFORMS names only an accelerator."""
    from jax._src import xla_bridge

    get_backend = xla_bridge.get_backend

    def without_cpu(platform=None):
        assert platform != "cpu", "The CPU back end was asked for."
        return get_backend(platform)

    platform("gpu")
    monkeypatch.setattr(xla_bridge, "get_backend", without_cpu)
    monkeypatch.setattr(choice, "free_bytes", lambda _: 0)
    with pytest.raises(AssertionError, match="CPU back end"):
        jax.devices("cpu")
    assert jg.fit(scipy.sparse.csr_array(X), COUNTS[0], jg.Poisson()).converged
    assert jg.fit_many(X, COUNTS, jg.Poisson()).status[2] == jg.Status.SEPARATED
    assert np.isfinite(jg.scan(X, G, CASES[0], jg.Bernoulli()).pvalues).all()
