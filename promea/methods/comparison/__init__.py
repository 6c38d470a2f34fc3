"""The comparison methods, one in each file."""
