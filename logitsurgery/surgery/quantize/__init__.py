"""Quantizes a head's rows."""
