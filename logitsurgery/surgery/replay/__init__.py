"""Sends a log of requests to a stock and a changed server, and compares their answers."""
