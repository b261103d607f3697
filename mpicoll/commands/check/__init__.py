"""`mpicoll check`: values on each backend, and the speed of each host and link."""
