"""The Newton loop, optax as a solver, and the implicit derivative rule."""
