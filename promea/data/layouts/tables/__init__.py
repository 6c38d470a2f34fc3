"""Find and read tables of labeled images."""
