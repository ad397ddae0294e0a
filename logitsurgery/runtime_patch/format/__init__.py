"""What a checkpoint says of its head, and how to find its files from inside an engine."""
