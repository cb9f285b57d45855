"""The kernel compiler behind `Program`: render, compile, cache, load and launch. It knows nothing of GEMMs."""
