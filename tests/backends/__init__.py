"""Plug-in backends with deliberate faults, for testing the conformance suite."""
