"""`mpicoll check` and `mpicoll info`. Importing this package loads none of it."""
