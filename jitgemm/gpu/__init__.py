"""The CUDA driver: devices, contexts, streams, and how long memory must live."""
