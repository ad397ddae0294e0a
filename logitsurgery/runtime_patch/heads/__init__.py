"""The kinds of head, and the one function that picks between them."""
