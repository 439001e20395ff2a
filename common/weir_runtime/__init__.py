"""What a model needs to run inside Triton: its settings, log, lifecycle and responses."""
