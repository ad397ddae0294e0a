"""Each kind of candidate has one file, whose `examine` returns `Evidence`. The other files are their helpers."""
