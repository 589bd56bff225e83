"""A lasso or an elastic net on a large X, solved on the columns that can be nonzero."""
