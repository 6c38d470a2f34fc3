"""What a sweep runs."""
