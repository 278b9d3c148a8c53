"""Captures in: photographs with their cameras, and the built-in scene."""
