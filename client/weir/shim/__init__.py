"""The HTTP APIs. Each translates to the same request and from the same deltas."""
