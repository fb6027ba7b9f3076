"""Checking answers and speed against stock TensorFlow. Private."""
