"""Accelerators. The logic is written once; a vendor's file holds only its facts."""
