"""Bitmasks of legal tokens and additive biases, and how they reach the scores on any device."""
