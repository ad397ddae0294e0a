"""The work of `verify` and `record`: one module for each kind of thing that they can be given."""
