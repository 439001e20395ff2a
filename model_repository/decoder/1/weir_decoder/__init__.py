"""The decoder decides which tokens exist."""
