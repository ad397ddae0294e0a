"""Attaches to transformers. Start at `load.py`."""
