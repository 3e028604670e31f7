"""The `ray-wds` command: one small file per subcommand."""
