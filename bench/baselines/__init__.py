"""The baselines that promea is measured against."""
