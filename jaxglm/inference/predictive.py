"""New responses at a given η, under any link: their log-density, their deviance, and draws."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.families.base import Family
from jaxglm.families.forms import Flag, Forms
from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.families.vector_forms import VectorForms
from jaxglm.inference.likelihood import dispersion_is_free
from jaxglm.numerics.shapes import Scalar

_FAR = 80.0  # a θ whose mean is at the end of its range, and whose exponential is still finite


class Predictive(NamedTuple):
    """One model's distribution for a row with a given η and prior weight."""

    family: Family
    forms: Forms | VectorForms
    link: AbstractLink
    dispersion: Array

    def deviance(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        """The row's part of a deviance; NaN if y is outside the support or η is infeasible."""
        forms, link = self.forms, self.link
        if isinstance(forms, VectorForms):
            trials = forms.row_trials(y)
            unit = forms.row_deviance(y, eta, link) * (1 if trials is None else trials)
            return jnp.where(forms.row_valid(y), weight * unit, jnp.nan)
        unit = forms.row_deviance(self.family.statistic(y), eta, link)
        return jnp.where(forms.row_valid(y) & self._feasible(eta), weight * unit, jnp.nan)

    def log_prob(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        """The log-density at the dispersion φ / w. Where φ is fixed, w multiplies it instead."""
        forms, link = self.forms, self.link
        divides, exists = self._weight_divides(y), self._exists(y)
        phi = jnp.where(exists, self.dispersion, 1) / jnp.where(divides, weight, 1)
        if not isinstance(forms, VectorForms):
            density = forms.row_log_peak(y, phi) - self.deviance(y, eta, 1 / (2 * phi))
            density *= jnp.where(divides, 1, weight)
        elif self.family.has_dispersion:
            density = self.family.log_prob(y, forms.row_theta(eta, link), phi)
        else:
            density = forms.row_log_prob(y, eta, link, weight)
        outside = ~forms.row_valid(y) & ~jnp.any(jnp.isnan(y)) & ~jnp.any(jnp.isnan(eta))
        return jnp.where(exists, jnp.where(outside, -jnp.inf, density), jnp.nan)

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar) -> Float[Array, "*response"]:
        """One response; NaN where the family has no distribution with this weight and φ."""
        forms, link, one = self.forms, self.link, jnp.ones((), eta.dtype)
        if isinstance(forms, VectorForms):
            theta = forms.row_theta(eta, link)
        elif isinstance(link, NaturalLink):
            theta = link.natural(eta)
        else:
            theta = forms.row_natural(forms.row_mean(eta, link))
            theta = jnp.where(jnp.isinf(theta), jnp.sign(theta) * _FAR, theta)
        exists = self._exists(one) & (self._weight_divides(one) | (weight == 1)) & (weight > 0)
        exists &= jnp.all(jnp.isfinite(theta)) & jnp.all(jnp.isfinite(self.dispersion))
        exists &= self._feasible(eta)
        drawn = self.family.draw(key, theta, self.dispersion / weight)
        return jnp.where(exists, drawn.astype(eta.dtype), jnp.nan)

    def _feasible(self, eta: Array) -> Flag:
        if isinstance(self.forms, VectorForms):
            return True  # its θ is NaN otherwise
        allowed = self.link.allows(eta) if isinstance(self.link, MeanLink) else True
        mean, (low, high, *slack) = self.forms.row_mean(eta, self.link), self.forms.mean_range()
        return allowed & (mean >= low - slack[0]) & (mean <= high + slack[1])

    def _is_free(self, y: Array) -> Flag:
        if isinstance(self.forms, VectorForms):
            return self.family.has_dispersion
        return dispersion_is_free(self.family, y)

    def _weight_divides(self, y: Array) -> Flag:
        return self._is_free(y) | self.family.weights_are_precisions

    def _exists(self, y: Array) -> Flag:
        """A family whose φ is fixed at 1 has only a quasi-likelihood at any other."""
        return self._is_free(y) | jnp.all(self.dispersion == 1)
