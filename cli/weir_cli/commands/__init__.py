"""The subcommands of `weir`, one per file."""
