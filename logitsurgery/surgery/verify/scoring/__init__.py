"""Runs the reference and the candidate on text, and compares them position by position."""
