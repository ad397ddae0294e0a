"""Shows a verdict."""
