"""Compiled programs on disk: they are found again, never stale, and no fault of the disk shows."""

import errno
import gc
import os
import shutil
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import compilations, draw

import jaxglm as jg
from jaxglm.numerics import compiling, disk_cache, fingerprints, programs

posix = pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
P = [0.01, 0.04, 0.03]
HOLM = [0.03, 0.06, 0.06]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGLM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def anew(monkeypatch):
    """Make a call as a new process would, and give its result and whether it compiled."""

    def run(call):
        monkeypatch.setattr(compiling, "_PROGRAMS", programs.Programs())
        with compilations() as seen:
            return call(), bool(seen)

    return run


@pytest.fixture
def compiles(anew, capfd):
    """Whether a small call has to compile. Its answer must be right, and nothing be printed."""

    def run(method="holm", right=HOLM):
        result, compiled = anew(lambda: jg.adjust_pvalues(P, method))
        assert_allclose(result, right)
        assert capfd.readouterr() == ("", "")
        return compiled

    return run


def started(code, cwd=None, **env):
    command = [sys.executable, "-c", "import numpy as np, jaxglm as jg\n" + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=os.environ | env, **pipes)


def numbers(process):
    out, errors = process.communicate(timeout=900)
    assert (process.returncode, errors) == (0, "")
    return np.array(out.split(), float)


def test_a_fit_is_loaded_without_tracing(anew, monkeypatch):
    X, y = draw("counts")
    first, compiled = anew(lambda: jg.fit(X, y, jg.Poisson()))
    monkeypatch.setattr("jaxglm.runtime.kernels.first_pass", None)
    again, recompiled = anew(lambda: jg.fit(X, y, jg.Poisson()))
    assert (compiled, recompiled) == (True, False)
    assert jax.tree.all(jax.tree.map(np.array_equal, first, again))


def test_the_results_of_a_loaded_program_are_like_any_other_array(anew):
    runs = [anew(lambda: compiling.jit(jnp.cumsum)(jnp.arange(3.0))) for _ in range(2)]
    loaded, compiled = runs[1]
    assert not compiled and jax.typeof(loaded) == jax.typeof(jnp.zeros(3))
    assert jax.grad(lambda a: jnp.sum(a + jnp.ones((2, 3))))(loaded).tolist() == [2, 2, 2]


def test_a_result_that_is_a_module_is_loaded_whole(anew):
    X, y = draw("counts")
    fit = jg.fit(X, y, jg.Poisson())
    (first, _), (again, recompiled) = (anew(lambda: fit.wald([0, 1, -1])) for _ in range(2))
    assert not recompiled
    assert jax.tree.structure(first) == jax.tree.structure(again)
    assert_allclose(again.pvalues, stats.chi2.sf(first.statistic, 1))


# Nothing stale


def test_whatever_is_static_and_every_setting_is_in_the_key(compiles):
    assert compiles()
    assert compiles("bonferroni", [0.03, 0.12, 0.09])
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    assert not compiles()


@pytest.mark.parametrize("change", ["flags", "version", "processor"])
def test_another_platform_has_programs_of_its_own(change, compiles, monkeypatch):
    class Other:
        platform_version, fingerprint = "cpu", int

    monkeypatch.setattr(fingerprints, "platform", fingerprints.platform.__wrapped__)
    compiles()
    assert not compiles()
    if change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    elif change == "version":
        monkeypatch.setattr(jax, "__version__", "0.0")
    else:
        monkeypatch.setattr("jaxlib.xla_client.get_topology_for_devices", lambda _: Other())
    assert compiles()


def test_a_users_function_is_known_by_its_constants_and_the_arguments_that_it_reads(anew):
    table = np.zeros(100_000, np.float32)

    def call(fn):
        return anew(lambda: float(compiling.jit(lambda a, b: fn(a, b))(1.0, 2.0)))

    assert [call(lambda a, b: 3 * a) for _ in range(2)] == [(3, True), (3, False)]
    assert call(lambda a, b: 3 * b) == (6, True)
    assert call(lambda a, b: jnp.sum(a * table))[0] == 0
    table = np.where(np.arange(100_000) == 54_321, 5, table)
    assert call(lambda a, b: jnp.sum(a * table))[0] == 5


def test_a_patched_family_is_not_taken_for_the_built_in_one(anew, monkeypatch):
    def mean():
        return jg.Poisson().mean(1.0)

    assert_allclose(anew(mean)[0], np.e)
    with monkeypatch.context() as patch:
        patch.setattr(jg.Poisson, "log_partition", lambda self, theta: jnp.exp(2 * theta) / 2)
        assert_allclose(anew(mean)[0], np.e**2)
    assert anew(mean) == (pytest.approx(np.e), False)


def test_a_program_that_calls_the_host_is_not_kept(anew, cache):
    double = compiling.jit(lambda x: jax.pure_callback(lambda x: 2 * x, x, x))
    assert anew(lambda: double(np.float32(2)))[0] == 4
    assert not list(cache.glob("*"))


OWN_FAMILY = """
import jax, jax.numpy as jnp, mine
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append(name))
fit = jg.fit(np.ones((4, 1)), [1.0, 2, 3, 6], mine.Mine())
print(fit.coef[0], sum("backend_compile" in name for name in compiled))
"""
MINE = """
import jax.numpy as jnp, jaxglm as jg
SHIFT = {}
class Mine(jg.Family):
    def log_partition(self, theta):
        return jnp.exp({} * theta + SHIFT)
"""


@pytest.mark.exhaustive
def test_a_family_and_a_constant_that_are_edited_between_processes(tmp_path):
    for shift, rate, compiled in [(0, 1, 1), (0, 1, 0), (1, 1, 1), (1, 2, 1)]:
        (tmp_path / "mine.py").write_text(MINE.format(shift, rate))
        got = numbers(started(OWN_FAMILY, tmp_path, PYTHONDONTWRITEBYTECODE="1"))
        assert_allclose(got, [(np.log(3 / rate) - shift) / rate, compiled])


@pytest.mark.exhaustive
def test_our_own_source_edited_between_processes_or_during_one(tmp_path):
    shutil.copytree(Path(jg.__file__).parent, tmp_path / "jaxglm")
    path = tmp_path / "jaxglm" / "inference" / "multiple.py"
    edit = f"p = open({str(path)!r}, 'r+'); s = p.read(); p.seek(0); "
    edit += "p.write(s.replace('rising * count', 'rising * count * 2')); p.close()\n"
    show = "print(*jg.adjust_pvalues([0.01, 0.02], 'bonferroni'))"
    assert_allclose(numbers(started(edit + show, tmp_path)), [0.02, 0.04])
    assert_allclose(numbers(started(show, tmp_path)), [0.04, 0.08])
    exec(edit)
    assert_allclose(numbers(started(show, tmp_path)), [0.08, 0.16])


@pytest.mark.exhaustive
def test_a_call_to_lapack_and_jaxs_own_cache_survive_a_new_process(tmp_path):
    code = """
    from jaxglm.numerics import compiling, inverse
    print(*compiling.jit(inverse.general_inverse)(np.diag([2.0, 4.0])).diagonal())
    print(*jg.adjust_pvalues([0.01, 0.02], 'bonferroni'))
    """
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    # JAX 0.10 logs false errors as it loads from its own cache.
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    # In the second run JAX's cache supplies the programs, which ours must not keep for the third.
    for run in range(3):
        assert_allclose(numbers(started(code, **env)), [0.5, 0.25, 0.02, 0.04])
        if run == 0:
            jg.clear_cache()


# The folder


@posix
def test_the_folder_is_private_and_one_that_others_can_write_is_not_used(compiles, cache):
    compiles()
    (file,) = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, file)] == [0o700, 0o600]
    for path, mode in [(cache, 0o770), (cache, 0o1777), (file, 0o666)]:
        path.chmod(mode)
        assert compiles()
        cache.chmod(0o700)
        assert not compiles()
    cache.chmod(0o777)
    compiles("bonferroni", [0.03, 0.12, 0.09])
    assert list(cache.iterdir()) == [file]


@posix
def test_another_users_folder_is_not_used(compiles, monkeypatch):
    compiles()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert compiles()


@pytest.mark.parametrize("fault", ["truncated", "empty", "a bit", "another program's"])
def test_a_damaged_file_is_replaced(fault, compiles, cache):
    compiles("bonferroni", [0.03, 0.12, 0.09])
    (other,) = cache.iterdir()
    compiles()
    (file,) = set(cache.iterdir()) - {other}
    whole = file.read_bytes()
    damaged = {
        "truncated": whole[: len(whole) // 2],
        "empty": b"",
        "a bit": whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:],
        "another program's": other.read_bytes(),
    }
    file.write_bytes(damaged[fault])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    ("call", "error"),
    [("os.replace", errno.ENOSPC), ("tempfile.mkstemp", errno.ENOSPC), ("os.mkdir", errno.EROFS)],
)
def test_a_full_disk_or_a_read_only_home_costs_a_compile(call, error, compiles, cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(call, refuse)
    assert [compiles(), compiles()] == [True, True]
    assert not list(cache.glob("*"))


def test_a_file_in_place_of_the_folder(compiles, cache):
    cache.write_text("mine")
    assert [compiles(), compiles(), cache.read_text()] == [True, True, "mine"]


@pytest.mark.exhaustive
def test_twenty_processes_at_once(cache, compiles):
    code = f"print(*jg.adjust_pvalues({P}, 'holm'))"
    for process in [started(code) for _ in range(20)]:
        assert_allclose(numbers(process), HOLM)
    assert len(list(cache.iterdir())) == 1


def test_the_least_recently_used_go_at_the_limit_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setenv("JAXGLM_CACHE_MB", "0.0035")
    for age, key in enumerate("abc"):
        disk_cache.write(key, bytes(1000))
        os.utime(next(cache.glob(f"{key}.*")), (age, age))
    (cache / "notes.txt").write_bytes(bytes(9000))
    disk_cache.read("a")
    disk_cache.write("d", bytes(1000))
    disk_cache.write("e", bytes(4000))
    assert [key for key in "abcde" if disk_cache.read(key)] == ["a", "c", "d"]
    jg.clear_cache()
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
    monkeypatch.setenv("JAXGLM_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="JAXGLM_CACHE_MB must be a number"):
        disk_cache.write("a", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="reads XDG_CACHE_HOME")
def test_the_default_folder_none_and_the_callers_settings(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXGLM_CACHE_DIR", "")
    settings = dict(jax.config.values)
    assert [compiles(), compiles(), list(tmp_path.iterdir())] == [True, True, []]
    monkeypatch.delenv("JAXGLM_CACHE_DIR")
    assert [compiles(), compiles()] == [True, False]
    assert len(list((tmp_path / "jaxglm").iterdir())) == 1
    assert jax.config.values == settings
    assert gc.isenabled()
