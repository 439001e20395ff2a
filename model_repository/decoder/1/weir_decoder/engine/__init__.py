"""Scheduling, the paged cache and sampling: the same on every device."""
