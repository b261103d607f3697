"""Programs that test_hosts.py runs on loopback hosts."""
