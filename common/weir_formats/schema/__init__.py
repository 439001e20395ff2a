"""Reads a request's JSON schemas, and checks values against them."""
