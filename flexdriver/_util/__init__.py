"""Helpers that any layer may use. None of them is public."""
