"""Detect copies of an image."""
