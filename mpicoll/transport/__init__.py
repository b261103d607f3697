"""A ring's ranks and how they reach, wait for and lose each other."""
