"""The subcommands of `weir`, a file each."""
