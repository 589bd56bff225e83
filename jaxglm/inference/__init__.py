"""Dispersion, likelihood and tests."""
