"""The one way to run a model, and the one client for a server."""
