"""Products, small factorisations, root finding, and special functions with sound derivatives."""
