"""Code that several comparison methods share."""
