"""Runs text through a reference and a candidate, and turns that into figures and gates, for verify and compare."""
