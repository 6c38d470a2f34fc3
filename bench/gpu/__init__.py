"""One command for a GPU machine with no network."""
