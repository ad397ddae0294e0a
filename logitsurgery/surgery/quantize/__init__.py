"""Head rows in fewer bits."""
