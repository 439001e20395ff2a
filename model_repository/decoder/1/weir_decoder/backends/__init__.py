"""Backends compute tokens. Each is imported only when it is chosen, since the local one needs torch."""
