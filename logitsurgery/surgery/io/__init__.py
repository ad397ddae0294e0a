"""Safe outputs, progress, and text that is safe to print."""
