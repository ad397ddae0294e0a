"""Each kind of candidate has one file, whose `examine` returns `Evidence`. `files`, `rows` and `facts` are shared."""
