"""Logging, progress bars, safe file output and text escaping."""
