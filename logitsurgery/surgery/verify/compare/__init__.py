"""`compare`'s work: several heads are scored and timed on one run of the model's body."""
