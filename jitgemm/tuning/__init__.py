"""Timing and benchmarks. These need torch, through which they also reach cuBLAS."""
