"""Checks a seeded sample of kernels against exact results."""
