"""Learns a model's output format by rendering conversations that differ in one thing."""
