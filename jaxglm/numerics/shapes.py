"""Names for the array shapes that most signatures use."""

from jaxtyping import Array, Float

Scalar = Float[Array, ""]
Rows = Float[Array, " n"]
Vector = Float[Array, " k"]
