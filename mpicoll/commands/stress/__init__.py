"""`mpicoll stress`: random sequences of calls, with every result checked."""
