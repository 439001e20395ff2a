"""Reads the values of a call as JSON, whatever the syntax around them."""
