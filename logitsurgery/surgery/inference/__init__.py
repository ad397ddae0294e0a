"""Runs a model in transformers, or queries a running server."""
