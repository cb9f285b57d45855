"""Races configs on the GPU, and stores the winners."""
