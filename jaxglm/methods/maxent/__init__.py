"""Maximum entropy given moments."""
