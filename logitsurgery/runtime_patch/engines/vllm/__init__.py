"""Attaches to vLLM. Start at `load.py`."""
