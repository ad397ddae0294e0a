"""A pruned head in SGLang: K logits become V, and online weight updates are declined."""

from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.hooks import Original
from logitsurgery.runtime_patch.engines.common.state import HeadState, scatter_of, state_of
from logitsurgery.runtime_patch.engines.sglang.limits import OTHER_ENGINE


def attach(state: HeadState) -> None:
    from sglang.srt.runtime_context import get_exec

    if state.scatter and get_exec().features.enable_custom_logit_processor:
        state.scatter.allow_mixing()


def get_logits(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    logits_metadata: Any,
    embedding_bias: Tensor | None = None,
    use_logits_buffer: bool = True,
    **kwargs: Any,
) -> Tensor:
    scatter = scatter_of(lm_head)
    if scatter is None:
        raise SurgeryError(
            f"This model scores with a {type(lm_head).__name__}, and not with its stored head. {OTHER_ENGINE}"
        )
    # The K logits come back scaled, gathered and capped. They must not go to SGLang's shared buffer, since a padded K
    # can equal V.
    logits = original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, False, **kwargs)
    buffer = logits_metadata.next_token_logits_buffer if use_logits_buffer else None
    fits = buffer is not None and buffer.shape == (len(logits), scatter.full_vocab)
    return scatter(logits, buffer if fits else None)


def update_obstacle(original: Original, model: Any = None) -> str | None:
    """Why an online weight update is declined, or None. SGLang asks before each update, and reports the text."""
    state = state_of(model)
    if state is None or state.choice.stored is None:
        return original(model)
    return (
        f"A {state.choice.stored.kind} head can't take online weight updates: its token ids belong to the checkpoint "
        "that was loaded. Restart the server on the new checkpoint."
    )


def restore_quant_config(head: Any) -> None:
    """Put back the NVFP4 config that the Marlin repack reads from the head, and that the constructor overwrites."""
    state = state_of(head)
    if state and state.choice.stored and state.choice.stored.quantization == "nvfp4":
        from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a16_nvfp4 as scheme

        head.quant_config = scheme._Nvfp4MarlinQuantConfig()
