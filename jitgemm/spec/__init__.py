"""Frozen values that describe work. This package imports nothing else of jitgemm."""
