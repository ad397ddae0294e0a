"""What `logitsurgery run` does before it starts a command."""
