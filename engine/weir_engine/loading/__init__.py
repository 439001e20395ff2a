"""Reads a checkpoint of any format into a model, one matrix at a time."""
