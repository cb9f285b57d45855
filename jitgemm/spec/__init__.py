"""Frozen values that describe work, and the tables that the rest is derived from."""
