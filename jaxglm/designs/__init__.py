"""The linear maps from coefficients to predictors."""
