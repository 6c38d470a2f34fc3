"""Typed configuration and recipes. Nothing here imports torch."""
