"""Names for the array shapes that most signatures use."""

from jaxtyping import Array, Bool, Float

Scalar = Float[Array, ""]
Rows = Float[Array, " n"]
Vector = Float[Array, " k"]
Coefficients = Float[Array, " p"]
Square = Float[Array, "p p"]
Predictors = Float[Array, "*m n"]
"""One number for each row, or a vector."""
Flag = Bool[Array, ""] | bool
