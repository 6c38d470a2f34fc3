"""Find domains, classes and splits in DATA."""
