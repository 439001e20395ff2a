"""The decoder as a service: requests in, frames out, and the threads between."""
