"""Training methods. `base` is their interface, and `registry` maps names to them."""
