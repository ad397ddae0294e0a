"""Timing heads and decoding."""
