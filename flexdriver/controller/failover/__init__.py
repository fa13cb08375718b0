"""Moves the volumes of dead nodes."""
