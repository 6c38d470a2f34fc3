"""Devices and precision, threads and memory, compilation, CUDA graphs and distributed training."""
