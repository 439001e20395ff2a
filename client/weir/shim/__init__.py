"""The HTTP APIs. Each translates its requests to one internal form, and deltas to its own wire format."""
