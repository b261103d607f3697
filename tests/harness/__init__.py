"""Runs tests on real ranks. See docs/testing.md."""
