"""Decode, resize and cache images."""
