"""The work of `compare`: every kind of head for one model, from one run of its body."""
