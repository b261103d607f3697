"""Calls on device arrays. A program that has none never imports this."""
