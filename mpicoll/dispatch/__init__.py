"""From a caller's arguments to a backend's work: check, agree, choose, run."""
