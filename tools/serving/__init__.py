"""The parts of measure_serving.py."""
