"""Corpus text and tokens can hold anything. Shown through this, they stay text."""

import re

# Terminal controls but for tab and newline, the marks that reorder text, halves of surrogate pairs, and the
# two other characters that XML forbids.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
