"""promea-plus, the default method."""
