"""Describes a model as parts, for a device's fused pass."""
