"""Cuts tokens out of a whole model, and numbers the others anew. What can't be renumbered for certain is refused."""
