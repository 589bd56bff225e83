"""Inputs with known answers, from R (see cases/generate.R), mpmath and published tables."""

import json
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from support import DATA, ROOT, exhaustive

import jaxglm as jg


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


CORE = read(ROOT / "tests/cases/core.jsonl")
HARD = read(ROOT / "tests/cases/hard.jsonl") + read(DATA / "published.jsonl")


MORE = [
    case
    for name in ("general", "inference", "shape", "shape-hard", "penalties", "models")
    for case in read(ROOT / f"tests/cases/{name}.jsonl")
]
VARIANCES = {
    "mu^2": lambda mu: mu**2,
    "mu^3": lambda mu: mu**3,
    "mu^2(1-mu)^2": lambda mu: (mu * (1 - mu)) ** 2,
    "mu+mu^2/2": lambda mu: mu + mu**2 / 2,
}


def build(spec):
    if "tuple" in spec:
        return tuple(map(np.array, spec["tuple"]))
    given = {k: VARIANCES[v] if k == "variance" else v for k, v in spec["args"].items()}
    return getattr(jg, spec["name"])(
        **{k: build(v) if k == "family" else v for k, v in given.items()}
    )


def attribute(result, name):
    for step in name.split("."):
        result = result[int(step)] if step.isdigit() else getattr(result, step)
    return result


def family_of(case):
    return build(case["family"])


def arguments(case):
    options = {"X": case.get("X"), "y": case["y"], **case["options"]}
    options = {k: build(v) if isinstance(v, dict) else v for k, v in options.items()}
    return {k: np.array(v, float) if isinstance(v, list) else v for k, v in options.items()}


def check(fit, case):
    assert jg.Status(int(fit.status)).name == case["expect"]["status"], case["name"]
    for name, listed in case["expect"].items():
        if name == "status":
            continue
        given = np.not_equal(np.array(listed, object), None)
        got, want = np.asarray(attribute(fit, name), float)[given], np.array(listed, float)[given]
        if case.get("elementwise"):
            allowed = np.where(want == 0, 1e-9, case["rtol"] * np.abs(want))
        else:
            allowed = case["rtol"] * np.max(np.abs(want), initial=0, where=np.isfinite(want)) + 1e-9
        close = np.isclose(got, want, rtol=0, atol=np.nan_to_num(allowed), equal_nan=True)
        assert close.all(), f"{case['name']}: {name} is {got}, not {want}"


def by_family(case):
    return pytest.mark.xdist_group(f"cases-{(case.get('family') or {}).get('name', 'Normal')}")


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c["name"], marks=by_family(c)) for c in CORE + HARD]
)
def test_alone(case):
    if "raises" in case["expect"]:
        with pytest.raises(ValueError, match=r"^(X|y|weights) must"):
            jg.fit(family=family_of(case), **arguments(case))
    else:
        check(jg.fit(family=family_of(case), **arguments(case)), case)


@pytest.mark.parametrize("case", [pytest.param(c, id=c["name"], marks=by_family(c)) for c in MORE])
def test_other_calls_and_options(case):
    given = arguments(case)
    if case["call"] == "mle":
        check(jg.mle(family_of(case), given["y"]), case)
    elif case["call"] == "gls":
        check(jg.gls(**given), case)
    else:
        check(getattr(jg, case["call"])(family=family_of(case), **given), case)


USUAL = ("Bernoulli", "Poisson", "Normal")
BATCHES = defaultdict(list)
for case in HARD:
    if len(case["y"]) == len(case["X"]):
        key = (case["family"]["name"], *map(case["options"].get, ("link", "dtype")))
        BATCHES["-".join(filter(None, key))].append(case)


@pytest.mark.parametrize(
    "cases",
    [
        (pytest.param if k in USUAL else exhaustive)(v, id=k, marks=[by_family(v[0])])
        for k, v in BATCHES.items()
    ],
)
def test_as_members_of_a_batch(cases):
    """Cases of one family and link go together, beside a model that is all NaN."""
    each = [arguments(case) for case in cases]
    n, p = np.max([one["X"].shape for one in each], axis=0)
    shape = (len(cases) + 1, n)
    batch = {"X": np.zeros((*shape, p)), "y": np.full(shape, np.nan), "offset": np.zeros(shape)}
    batch |= {"weights": np.ones(shape), "frequency": np.ones(shape)}
    for i, one in enumerate(each):
        batch["frequency"][i, len(one["y"]) :] = 0
        for name in batch.keys() & one.keys():
            batch[name][(i, *map(slice, one[name].shape))] = one[name]
    options = {name: each[0].get(name) for name in ("link", "dtype")}
    *fits, spoilt = jg.fit_many(family=family_of(cases[0]), **batch, **options)

    assert spoilt.status == jg.Status.INVALID
    for fit, case in zip(fits, cases, strict=True):
        if "raises" in case["expect"]:
            assert fit.status == jg.Status.INVALID
            continue
        values = {name: getattr(fit, name) for name in case["expect"]}
        columns = len(case["X"][0])
        check(
            SimpleNamespace(**{k: v[:columns] if np.ndim(v) else v for k, v in values.items()}),
            case,
        )
