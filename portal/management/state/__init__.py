"""The subcommands of `interlock state`. Each returns a `Report`."""
