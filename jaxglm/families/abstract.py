"""What a `Family` and a `Likelihood` both declare, for the code that checks and names things."""

import abc
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import equinox as eqx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxglm.designs.layout import Layout
from jaxglm.families.links import AbstractLink
from jaxglm.numerics.packing import Parameter
from jaxglm.numerics.pickling import HoldsFunctions
from jaxglm.numerics.shapes import Flag, Scalar

if TYPE_CHECKING:
    from jaxglm.families.likelihood import Likelihood


class AbstractFamily(eqx.Module, HoldsFunctions):
    """What the `family` argument of a fit takes: a `Family` or a `Likelihood`."""

    has_link: ClassVar[bool] = False
    has_log_partition: ClassVar[bool] = False
    """Whether it has an A. A `Likelihood` has none, and nor has a quasi-likelihood."""
    has_dispersion: ClassVar[bool] = False
    """Whether φ is a free parameter, which a fit then estimates by default."""
    has_fixed_dispersion: ClassVar[bool] = False
    """Whether φ is known to be 1. Otherwise `log_base_measure` tells, by depending on it or not."""
    has_matrix_dispersion: ClassVar[bool] = False
    """Whether φ is the covariance matrix of a vector response."""
    is_normal: ClassVar[bool] = False
    """Whether responses are normal, so that a new one has a prediction interval."""
    weights_are_precisions: ClassVar[bool] = False
    """Whether the likelihood takes a prior weight w as dispersion φ / w, and not as a power."""
    has_scalar_parameters: ClassVar[bool] = False
    """Whether each field is one number, so that an array in a batch holds one for each model."""
    is_self_contained: ClassVar[bool] = False
    """Whether the methods read nothing but the fields, and so need no tracing before each fit."""
    response_type: ClassVar[Literal["number", "binary", "proportion", "class", "ordered"]] = (
        "number"
    )
    """How a formula reads its response. Text may be "binary", a "proportion" or a "class", and a
    proportion may be given as successes and failures."""
    predicts_shares: ClassVar[bool] = False
    """Whether a vector family's predictions lie between 0 and 1, as their intervals then do."""
    predictor_names: ClassVar[tuple[str, ...] | None] = None
    """The names of the elements of a vector η. A `Likelihood` that has them may take one design."""
    support_advice: ClassVar[str] = ""
    """Added to the error about a y that is refused."""
    status_messages: ClassVar[dict[str, str]] = {}
    """By a status's name, a message in place of the usual one."""

    def valid_parameters(self) -> Flag:
        """Whether the fields hold allowed values. A model whose fields do not is `INVALID`."""
        return True

    def in_support(self, y: Array) -> Flag:
        """Whether y may occur."""
        return True

    def statistic(self, y: Array) -> Array:
        """T(y), of which the mean is modelled."""
        return y

    def takes_vector_response(self, size: int) -> bool:
        """Whether this many columns on the left of a formula are one y, and not one model each."""
        return True

    def mean_range(self) -> tuple[Scalar | float, Scalar | float] | None:
        """The ends of the range of a scalar mean, if they are declared."""
        return None

    @abc.abstractmethod
    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> "Likelihood":
        """The row likelihood under a link. `y` is any one response."""

    def class_count(self) -> int | None:
        """Where responses are classes, how many there are, if that has been said."""
        return None

    def with_classes(self, count: int) -> "AbstractFamily":
        """The family for that many."""
        return self

    @property
    def has_density(self) -> bool:
        """Whether its log-likelihood is known, with the constant."""
        return True

    @property
    def alpha_method(self) -> str | None:
        """How a fit is to estimate a negative binomial's α, if it has one that is not given."""
        return None

    def with_alpha(self, alpha: Parameter) -> Self:
        """The family at an estimate of that α."""
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        """Whether an optional method has been written, and is not the default."""
        owner = next(cls for cls in type(self).__mro__ if method in vars(cls))
        return AbstractFamily not in (owner, *owner.__bases__)
