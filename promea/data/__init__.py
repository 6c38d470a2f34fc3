"""Datasets: layouts on disk, splits, duplicate detection, decoding and augmentation."""
