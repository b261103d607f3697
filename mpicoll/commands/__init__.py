"""The `mpicoll` commands."""
