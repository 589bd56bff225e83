"""Models of a family with several statistics: each row has a vector of predictors."""
