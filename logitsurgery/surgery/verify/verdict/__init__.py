"""Turns the comparison into figures, gates and advice."""
