"""Assess a finished model on a new domain, and adapt it to that domain."""
