"""The subcommands that export adds."""
