"""Finds a model's files and reads the small ones. Nothing here needs torch."""
