"""Comparing a changed model with the original."""
