"""The `mpicoll run` command."""
