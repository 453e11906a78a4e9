"""Atari and Gymnasium behind one batched interface. NumPy only."""
