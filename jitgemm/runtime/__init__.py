"""The only package that talks to the CUDA driver."""
