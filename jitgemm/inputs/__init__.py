"""From what users name (shapes, manifests, recordings, models) to a list of requests. Knows nothing of kernels."""
