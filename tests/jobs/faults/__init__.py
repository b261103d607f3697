"""Programs in which something goes wrong, for the tests one folder up."""
