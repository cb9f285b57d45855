"""Compiled kernels on disk. Trouble here costs a compile, never the process."""
