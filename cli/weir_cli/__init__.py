"""The `weir` command: its subcommands, the launcher, and the comparison of two servers."""
