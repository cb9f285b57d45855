"""The public functions. They hold the docstrings, and leave the work to the packages below."""
