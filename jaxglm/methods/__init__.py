"""What is built on a fit, each whole in one place."""
