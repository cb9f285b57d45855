"""From requests to the kernels that serve them, and from those to the disk cache. Needs no GPU."""
