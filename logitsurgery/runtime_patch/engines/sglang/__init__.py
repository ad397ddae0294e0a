"""Attaches to SGLang. Start at `load.py`."""
