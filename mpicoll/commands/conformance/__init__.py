"""`mpicoll conformance`, and the supervision of its ranks."""
