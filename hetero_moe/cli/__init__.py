"""The `hetero-moe` command: one module a subcommand, each of which only parses and prints."""
