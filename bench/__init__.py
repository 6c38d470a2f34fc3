"""Benchmarks of promea against its baselines. See docs/benchmarks.md."""
