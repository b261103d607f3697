"""`mpicoll conformance`."""
