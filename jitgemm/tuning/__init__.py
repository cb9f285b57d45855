"""Timing and benchmarks, which need torch and reach cuBLAS through it, and the self-test, which does not."""
