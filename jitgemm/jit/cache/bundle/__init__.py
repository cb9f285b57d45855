"""A cache's contents in one file, to carry to another machine. docs/cache.md gives the format."""
