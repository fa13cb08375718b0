"""Keeps the names of release 1.0 importable."""

from flexdriver.flex.protocol import Options, parse_options

__all__ = ["Options", "parse_options"]
