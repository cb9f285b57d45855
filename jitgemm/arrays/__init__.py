"""Other libraries' arrays: where their memory is, which stream is current, and how to allocate a result."""
