"""Joins results that are made a block of rows at a time."""

from collections.abc import Mapping

from torch import Tensor


class RowBuffer:
    """Tensors that are filled in place.

    A list of parts would lie between the blocks' large temporaries, and fragment the heap by gigabytes.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self.done = rows, 0
        self.tensors: dict[str, Tensor] = {}

    def add(self, rows: int, parts: Mapping[str, Tensor]) -> None:
        """The next `rows` rows. A part may pack several rows into each of its own."""
        for name, part in parts.items():
            if name not in self.tensors:
                self.tensors[name] = part.new_empty((-(-len(part) * self.rows // rows), *part.shape[1:]))
            start = self.done * len(part) // rows
            self.tensors[name][start : start + len(part)] = part
        self.done += rows
