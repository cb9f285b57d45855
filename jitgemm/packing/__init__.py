"""Packed weights: making them from plain weights and from checkpoints, on the GPU."""
