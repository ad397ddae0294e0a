"""`head_rows`: a head's rows by token id, for code that reads them as label embeddings."""

from collections.abc import Iterable

from torch import Tensor

from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.stored_head import open_rows, row_numbers
from logitsurgery.surgery.options.fields import PathLike


def head_rows(path: PathLike, token_ids: Iterable[int], *, trust_remote_code: bool = False) -> Tensor:
    """The head's rows for these original token ids, in their order: [len(token_ids), H].

    A dense head keeps its dtype, and a quantized one is dequantized to float32. A pruned id raises SurgeryError.
    """
    checkpoint = open_checkpoint(path, trust_remote_code).with_weights()
    head, tokens = open_rows(checkpoint)
    rows = row_numbers(tokens, map(int, token_ids), checkpoint.name)
    if not rows:
        return head.floats([0])[:0]
    return head.floats(rows)
