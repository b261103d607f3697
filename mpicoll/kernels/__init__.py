"""The built-in backends, and the registry that chooses among backends."""
