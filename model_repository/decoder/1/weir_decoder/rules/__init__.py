"""The token rules: masks before sampling, verdicts after it."""
