"""Many candidate columns, each tested beside the same covariates."""
