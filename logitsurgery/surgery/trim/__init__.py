"""Removes tokens from a whole model, and renumbers the others. A model that can't be renumbered safely is refused."""
