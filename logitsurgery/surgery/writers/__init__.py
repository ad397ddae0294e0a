"""The kinds of checkpoint that `prune` writes. Each has a module that makes its plan and carries it out."""
