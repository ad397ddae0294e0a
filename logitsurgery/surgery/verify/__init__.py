"""Everything that judges a head. Data flows one way:

    texts -> reference -> candidates/ -> evidence -> gates -> verdict -> report

A file in `candidates/` loads, checks and scores one kind of candidate, and returns `Evidence`. Nothing after that asks
which kind it was. `compare/` judges several heads with the same scorer and the same gates.
"""
