"""What a pickle holds, and how those of earlier formats are read.

In format 2 an object is the call `jaxglm._restore(2, name, fields)`. The name is that under which
its class was registered, so a class may move or be renamed. To rename a *field* is to change the
format: raise `FORMAT`, convert the old fields in `restore`, and add a file to `tests/stored/`.

Format 1, of jaxglm 0.2 and before, named each class by its module. See `serve_format_1`.
"""

import copyreg
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.layout import Layout
from jaxglm.families.distributional import UsualParameters
from jaxglm.families.links import LINKS
from jaxglm.inference.clusters import Satterthwaite
from jaxglm.inference.estimability import Undetermined
from jaxglm.inference.residuals import Influence
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.pickling import picklable, unwrapped
from jaxglm.result import Fit, Moderation

FORMAT = 2

Fields = dict[str, Any]
Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, type] = {}


def stored_as(name: str) -> Callable[[Class], Class]:
    """Registers a class under the name that it has in pickles. Its subclasses are not affected."""

    def register(cls: Class) -> Class:
        _CLASSES[name] = cls
        copyreg.pickle(cls, lambda value: (restore, (FORMAT, name, _fields(value))))
        return cls

    return register


def _fields(value: Any) -> Fields:
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if isinstance(value, Packed):
        # A pickled tree structure would depend on the version of JAX.
        return {"tree": value.unpack()}
    return picklable(getattr(value, "_asdict", value.__getstate__)() or {})


def restore(version: int, name: str, fields: Fields) -> object:
    """The object that was stored with these fields."""
    if version > FORMAT:
        raise ValueError(
            f"This pickle is in format {version}, and this version of jaxglm reads formats up to "
            f"{FORMAT}. Upgrade jaxglm to open it."
        )
    cls, fields = _class_named(name), unwrapped(fields)
    if cls is Packed:
        return Packed.of(fields["tree"])
    if issubclass(cls, enum.Enum | tuple):
        return cls(**fields)
    # No constructor runs: it would convert a batch's parameters, or derive them again.
    value: Any = object.__new__(cls)
    getattr(value, "__setstate__", vars(value).update)(fields)
    return value


# Pickles name this function, so it goes by a name that does not depend on this file's.
restore.__module__, restore.__qualname__ = "jaxglm", "_restore"


def _class_named(name: str) -> type:
    if name not in _CLASSES:
        # The classes of frames/ are registered when the package first imports them.
        package, _, public = name.rpartition(".")
        getattr(sys.modules["jaxglm"], public if package else "Model", None)
    if name not in _CLASSES:
        raise ValueError(f"This pickle holds a {name}, which needs a later version of jaxglm.")
    return _CLASSES[name]


def register_classes(public: Mapping[str, object]) -> None:
    """Registers the package's public classes, and those that its results hold."""
    for name, cls in public.items():
        if isinstance(cls, type) and not issubclass(cls, Warning):
            stored_as(f"jaxglm.{name}")(cls)
    for name, link in LINKS.items():
        stored_as(f"{name} link")(type(link))
    for name, cls in {
        "Influence": Influence,
        "Layout": Layout,
        "Moderation": Moderation,
        "Packed": Packed,
        "Satterthwaite": Satterthwaite,
        "Undetermined": Undetermined,
        "UsualParameters": UsualParameters,
    }.items():
        stored_as(name)(cls)


# Format 1

_FORMAT_1 = {
    "api.check": "FamilyReport",
    "api.failures": "FitWarning",
    "api.hypotheses": "Test",
    "api.maxent": "MaxEnt",
    "api.mle": "MLE",
    "api.result": "Fit Moderation",
    "batch.bootstrap": "Bootstrap",
    "batch.paths": "CrossValidation Path",
    "batch.scan": "Scan",
    "families.base": "Family",
    "families.categorical": "Multinomial",
    "families.continuous": "Exponential Gamma InverseGaussian Normal Tweedie",
    "families.discrete": "Bernoulli Binomial NegativeBinomial Poisson",
    "families.quasi": "Quasi",
    "families.vectors": "Beta Dirichlet GammaShapeRate MultivariateNormal NormalMeanVariance "
    "UsualParameters VonMises",
    "frames.model": "Model Models",
    "frames.study": "Study",
    "links": "Cauchit CLogLog Identity Inverse InverseSquared Link Log Logit LogLog NaturalLink "
    "Probit Sqrt",
    "models.layout": "Layout",
    "models.maxent": "Constraints",
    "models.penalties": "ElasticNet Firth Ridge",
    "models.residuals": "Influence",
    "models.status": "Status",
    "models.support": "Interval",
    "numerics.packing": "Packed",
    "solvers.first_order": "Optax",
    "solvers.newton": "IRLS Newton",
}
"""The classes that format 1 names, by the module that they were in. It also names `jaxglm.nn`,
`frames.estimators` and `frames.summary`, which have not moved."""


def serve_format_1(public: Mapping[str, object]) -> None:
    """Puts each class of format 1 where `pickle` will look for it."""
    classes = {**_CLASSES, **public, "Fit": _Fit1, "Study": _Study1}
    classes |= {"Model": _Model1, "Models": _Models1, "NaturalLink": type(LINKS["canonical"])}
    links = {name.replace("_", ""): type(link) for name, link in LINKS.items()}
    for path, names in _FORMAT_1.items():
        _module(path.partition(".")[0])
        module = _module(path)
        for name in names.split():
            vars(module).setdefault(name, classes.get(name) or links[name.lower()])


def _module(path: str) -> types.ModuleType:
    """The package's own module of this name if it has one, and otherwise an empty one."""
    return sys.modules.setdefault(f"jaxglm.{path}", types.ModuleType(f"jaxglm.{path}"))


class _Fit1(eqx.Module):
    """Becomes a `Fit`. Format 1 had no undetermined directions, and held `cov` with its NaN."""

    def __setstate__(self, state: Fields) -> None:
        layout, coef, aliased = state["_layout"], state["coef"], state["aliased"]
        if layout is not None:
            coef, aliased = layout.flat(coef), layout.flat(aliased)
        xp: Any = jnp if isinstance(coef, jax.Array) else np
        left_out = aliased[..., None] | aliased[..., None, :]
        cov, derivative = (
            None if square is None else xp.where(left_out, 0, square)
            for square in (state.pop("cov"), state.pop("cov_slope"))
        )
        none = xp.zeros((*coef.shape[:-1], 2, coef.shape[-1]), coef.dtype)
        identity = xp.eye(coef.shape[-1], dtype=coef.dtype)
        state["_alpha_method"] = state.pop("_shape")
        vars(self).update(
            state,
            cov_slope=derivative,
            _covariance=cov,
            _basis=None if cov is None else xp.broadcast_to(identity, cov.shape),
            _undetermined=Undetermined(none, none, xp.ones_like(coef)),
            _satterthwaite=None,
            _cov=state["_cov"] if state["correlation"] is None else "CR0",  # a GEE had no other
        )
        object.__setattr__(self, "__class__", Fit)


class _Study1:
    """A model's formula, columns and options."""


class _Model1:
    """Becomes a `Model`. Format 1 held no encoding, so that is derived here, by the old rules."""

    name = "jaxglm.Model"

    def __setstate__(self, state: Fields) -> None:
        fit, specification = state["fit"], _specification_1(vars(state["_study"]))
        # Refits must use the covariance of the fit, and the default has changed since.
        specification = dataclasses.replace(specification, cov=fit._cov)
        vars(self).update(_specification=specification, fit=fit, cv=state.get("cv"))
        self.__class__ = _class_named(self.name)


class _Models1(_Model1):
    name = "jaxglm.Models"


def _specification_1(study: Fields) -> Any:
    """The specification under which a formula means what it did in jaxglm 0.2."""
    # These need pandas, which only a pickle of a model should import.
    from formulaic.transforms import identity

    from jaxglm.frames.encoding import Encoding, named_terms
    from jaxglm.frames.model_frame import ModelFrame
    from jaxglm.frames.specification import Specification
    from jaxglm.frames.syntax import Parsed

    frame = object.__new__(ModelFrame)
    same = ("formula", "index", "left", "many", "by_row", "sources", "family", "max_columns")
    frame.__setstate__({name: study[name] for name in same} | {"right": study["frame"]})
    # Unused categories were dropped, while a band that no row was in kept its column.
    for name in frame.right.select_dtypes("category"):
        used = frame.right[name][frame.kept].cat.remove_unused_categories().cat.categories
        frame.right[name] = frame.right[name].cat.set_categories(used)

    def all_levels(_: str, series: Any) -> list[object]:
        return series.astype("category").cat.categories.tolist()

    available = [name for name in study["available"] if name in frame.right]
    parts, factors = named_terms(Parsed.of(frame.formula).designs(available), list(frame.right))
    for factor in factors.values():
        # exp10(x) was x ** 10, and booleans added up as `or`.
        factor.context = study["context"] | {"exp10": functools.partial(pow, exp=10)}
        factor.context["_number"] = identity
    frame.encoding, frame.X = Encoding.of(
        parts, factors, frame.rows, frame.max_columns, False, all_levels
    )
    return Specification(frame, **study["options"])
