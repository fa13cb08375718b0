"""Volumes from claim to deletion."""
