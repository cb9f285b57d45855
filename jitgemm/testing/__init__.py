"""Random operands, the exact reference and the timing method, for the tuner, the self-test, the benchmark and tests."""
