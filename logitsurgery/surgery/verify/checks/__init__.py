"""The checks of files and servers that come before any scoring."""
