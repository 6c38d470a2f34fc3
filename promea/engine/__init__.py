"""Training and evaluation. The engine knows the method interface and no method."""
